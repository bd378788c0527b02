"""Downloads, mirrors, and the data sets in the store."""
