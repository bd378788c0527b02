"""The study file, its expansion into runs, their ids, and its hypotheses."""
