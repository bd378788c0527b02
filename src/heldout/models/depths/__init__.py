"""Depth schemes decide which blocks run, and how often. The module named for a kind has its `build`."""
