"""One transformer, and the front ends that plug into it."""
