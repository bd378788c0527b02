"""Position schemes. The module named for a kind has its `build`."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.specs.model import ModelSettings


class Positions(nn.Module):
    """The three places where a scheme may act. One instance serves all layers, and this one does nothing."""

    def __init__(self, model: ModelSettings, longest: int) -> None:
        super().__init__()
        self.width, self.longest = model.width, longest

    def first_rows(self) -> nn.Parameter | None:
        """Rows that the model keeps for it, under the name that stored weights give them."""
        return None

    def forward(self, x: Tensor, layout: Layout, table: Tensor | None) -> Tensor:
        """The first vectors [rows, length, width], with positions. `table` is what `first_rows` gave."""
        return x

    def turned(self, q: Tensor, k: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Attention's queries and keys, both [rows, heads, length, size]."""
        return q, k

    def bias(self, layout: Layout) -> Tensor | None:
        """[rows or 1, heads, query, key], added to attention's scores."""
        return None
