"""Compare small transformers on combinations held out of training."""

from heldout.api import TrainedModel, load_model, load_predictions, load_scores
from heldout.errors import HeldoutError
from heldout.recording import add_loss, log

__all__ = ["HeldoutError", "TrainedModel", "add_loss", "load_model", "load_predictions", "load_scores", "log"]
