"""Linear attention: an average of the values so far, weighted by products of positive features."""

from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.attention import Layout
from heldout.models.mixers.chunked import recur
from heldout.models.mixers.pieces import by_head
from heldout.models.weights import branch_gain, linear
from heldout.specs.mixers import LinearAttention
from heldout.specs.model import ModelSettings


class LinearAttentionMixer(nn.Module):
    def __init__(self, settings: LinearAttention, width: int, model: ModelSettings) -> None:
        super().__init__()
        self.heads = model.heads
        self.qkv, self.out = linear(width, 3 * width), linear(width, width, branch_gain(model))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        qk, v = self.qkv(x).split(2 * x.shape[-1], -1)
        q, k, v = (by_head(one, self.heads) for one in (*(F.elu(qk) + 1).chunk(2, -1), v))
        # A last value of 1 adds up the weights.
        sums = recur(q, k, F.pad(v, (0, 1), value=1), layout)
        values, weights = sums.split([v.shape[-1], 1], -1)
        result: Tensor = self.out((values / weights.clamp(min=1e-6)).flatten(2))
        return result


build = LinearAttentionMixer
