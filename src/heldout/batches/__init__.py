"""Examples as tensors, and the order that they are drawn in."""
