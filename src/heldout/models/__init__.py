"""One transformer, the parts that plug into it, and other architectures beside it."""
