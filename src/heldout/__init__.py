"""Compare small transformers on combinations held out of training."""

from heldout import moved
from heldout.api import TrainedModel, load_model, load_scores
from heldout.errors import HeldoutError

__all__ = ["HeldoutError", "TrainedModel", "load_model", "load_scores"]

moved.install()
