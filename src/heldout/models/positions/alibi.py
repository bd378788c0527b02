"""ALiBi: each head's scores fall with distance, at a slope of its own."""

import torch
from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.positions import Positions
from heldout.specs.model import ModelSettings


class Alibi(Positions):
    slopes: Tensor

    def __init__(self, model: ModelSettings, longest: int) -> None:
        super().__init__(model, longest)
        power = 1 << (model.heads.bit_length() - 1)
        steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (model.heads - power), 2)]  # other heads fall in between
        self.register_buffer("slopes", torch.tensor([2 ** (-4 * step / power) for step in steps]), persistent=False)

    def bias(self, layout: Layout) -> Tensor:
        return -self.slopes[:, None, None] * layout.distances[:, None]


build = Alibi
