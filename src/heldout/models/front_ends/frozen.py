"""The sparse front end, with a random kit that never learns."""

from torch import nn

from heldout.models.front_ends.kit import Kit
from heldout.models.front_ends.reader import ReaderFrontEnd
from heldout.specs.front_ends import Frozen


def build(settings: Frozen, vocabulary: int, width: int) -> nn.Module:
    return ReaderFrontEnd(settings, vocabulary, width, Kit(settings, width, learns=False))
