"""Fixed sines and cosines (Vaswani et al. 2017)."""

import torch
from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.positions import Positions


class Sinusoidal(Positions):
    def places(self, layout: Layout) -> Tensor:
        return layout.positions

    def forward(self, x: Tensor, layout: Layout, table: Tensor | None) -> Tensor:
        rates = 10_000 ** (-torch.arange(0, self.width, 2, device=x.device, dtype=x.dtype) / self.width)
        angles = self.places(layout)[..., None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., : self.width]
        # The paper multiplies the token's vector by sqrt(width). Ours keep unit length, so the waves shrink instead.
        return x.add(waves, alpha=self.width**-0.5)


build = Sinusoidal
