"""Whole blocks. The module named for a kind has its `build`."""
