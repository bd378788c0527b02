"""The reader's best few scores weigh rows of a learned kit."""

from torch import nn

from heldout.models.front_ends.kit import Kit
from heldout.models.front_ends.reader import ReaderFrontEnd
from heldout.specs.front_ends import Sparse


def build(settings: Sparse, vocabulary: int, width: int) -> nn.Module:
    return ReaderFrontEnd(settings, vocabulary, width, Kit(settings, width))
