"""One learned row for each position."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.positions import Positions
from heldout.models.weights import rows


class Learned(Positions):
    def first_rows(self) -> nn.Parameter:
        return rows(self.longest, self.width)

    def forward(self, x: Tensor, layout: Layout, table: Tensor | None) -> Tensor:
        assert table is not None
        return x + nn.functional.embedding(layout.positions, table)


build = Learned
