"""Rotary positions, over the whole of each head."""

from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.positions import Positions
from heldout.specs.model import ModelSettings


class Rotary(Positions):
    def __init__(self, model: ModelSettings, longest: int) -> None:
        super().__init__(model, longest)
        self.base = model.rotary_base

    def turned(self, q: Tensor, k: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        return layout.rotate(q, self.base), layout.rotate(k, self.base)


build = Rotary
