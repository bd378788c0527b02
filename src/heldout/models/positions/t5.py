"""T5's relative positions: a learned score for each head and bucket of distances."""

import torch
from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.positions import Positions
from heldout.specs.model import ModelSettings
from heldout.specs.positions import T5_BUCKETS, T5_FARTHEST, t5_bucket


class T5(Positions):
    buckets: Tensor

    def __init__(self, model: ModelSettings, longest: int) -> None:
        super().__init__(model, longest)
        self.scores = nn.Parameter(torch.randn(T5_BUCKETS, model.heads) * model.width**-0.5)
        self.register_buffer("buckets", torch.tensor([t5_bucket(n) for n in range(T5_FARTHEST + 1)]), persistent=False)

    def bias(self, layout: Layout) -> Tensor:
        by_distance = self.scores.index_select(0, self.buckets)
        return nn.functional.embedding(layout.distances.clamp(0, T5_FARTHEST), by_distance).permute(0, 3, 1, 2)


build = T5
