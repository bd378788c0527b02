"""The one training loop, with its objective, optimizers and checkpoints."""
