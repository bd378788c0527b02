"""One learned row per token."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.outputs import FirstVectors
from heldout.models.weights import rows
from heldout.specs.front_ends import TokenTable


class TableFrontEnd(nn.Module):
    def __init__(self, settings: TokenTable, vocabulary: int, width: int) -> None:
        super().__init__()
        self.rows = rows(vocabulary, width)

    def forward(self, tokens: Tensor, layout: Layout) -> FirstVectors:
        return FirstVectors(nn.functional.embedding(tokens, self.rows))


build = TableFrontEnd
