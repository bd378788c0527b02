"""One module for each kind of test: its settings, its examples, and the checking of answers."""
