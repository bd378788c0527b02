"""Scores, verdicts, statistics and cost, from the records on disk."""
