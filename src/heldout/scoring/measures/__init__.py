"""Measures of a trained model. The module named for a kind has its `measure`."""
