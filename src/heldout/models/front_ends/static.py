"""A fixed mix of parts for each token, whatever its context."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.front_ends.kit import Kit
from heldout.models.outputs import FirstVectors
from heldout.specs.front_ends import Static


class StaticFrontEnd(nn.Module):
    def __init__(self, settings: Static, vocabulary: int, width: int) -> None:
        super().__init__()
        self.kit = Kit(settings, width)
        self.scores = nn.Embedding(vocabulary, settings.parts)

    def forward(self, tokens: Tensor, layout: Layout) -> FirstVectors:
        first: FirstVectors = self.kit(self.scores(tokens), layout)
        return first


build = StaticFrontEnd
