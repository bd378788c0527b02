"""Typed settings, their expansion into runs, and run identity."""
