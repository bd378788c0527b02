"""Feed-forward layers. The module named for a kind has its `build`."""
