"""The usual feed-forward layer."""

from torch import nn

from heldout.models.stack import FeedForward
from heldout.models.weights import branch_gain
from heldout.specs.feed_forwards import DenseFeedForward
from heldout.specs.model import ModelSettings


def build(settings: DenseFeedForward, width: int, model: ModelSettings) -> nn.Module:
    return FeedForward(model, branch_gain(model))
