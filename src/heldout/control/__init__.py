"""The steps of an invocation, shared by the Snakefile and the command line."""
