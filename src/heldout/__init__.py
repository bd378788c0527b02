"""Compare small transformers on combinations held out of training."""
