"""Sinusoids of a sorted draw of positions from a wide range, so that training reaches all of the range."""

import torch
from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.positions.sinusoidal import Sinusoidal
from heldout.specs.model import ModelSettings

_RANGE = 2048


class Randomised(Sinusoidal):
    scoring_places: Tensor

    def __init__(self, model: ModelSettings, longest: int) -> None:
        super().__init__(model, longest)
        self.range = max(_RANGE, 2 * longest)
        # Scored examples are grouped by length, so a draw sized to their batch would tell each its answer's length.
        self.register_buffer("scoring_places", torch.randperm(self.range)[:longest].sort().values)

    def places(self, layout: Layout) -> Tensor:
        if not self.training:
            return self.scoring_places[layout.positions]
        is_left_out = torch.randperm(self.range, device=layout.positions.device) > layout.positions.max()
        return is_left_out.int().argsort(stable=True)[layout.positions]  # the drawn ones come first, in order


build = Randomised
