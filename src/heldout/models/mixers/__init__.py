"""What mixes tokens in a block. The module named for a kind has its `build`."""
