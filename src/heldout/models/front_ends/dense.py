"""The control for sparse: the same reader and as many parameters, with every score used."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.front_ends.reader import ReaderFrontEnd
from heldout.models.outputs import FirstVectors
from heldout.models.weights import rows
from heldout.specs.front_ends import Dense


class DenseKit(nn.Module):
    def __init__(self, parts: int, width: int) -> None:
        super().__init__()
        self.rows = rows(parts, width)

    def forward(self, scores: Tensor, layout: Layout, is_final: bool) -> FirstVectors:
        return FirstVectors(scores @ self.rows * len(self.rows) ** -0.5)


def build(settings: Dense, vocabulary: int, width: int) -> nn.Module:
    return ReaderFrontEnd(settings, vocabulary, width, DenseKit(settings.parts, width))
