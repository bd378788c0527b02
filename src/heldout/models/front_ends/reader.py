"""A small reader that scores the parts from context; what mixes them is the arm's choice."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.attention import Attention, Layout
from heldout.models.outputs import FirstVectors
from heldout.models.weights import linear
from heldout.specs.front_ends import READER_HEADS, READER_WIDTH, REFINER_WIDTH, ReaderSettings


class ReaderFrontEnd(nn.Module):
    def __init__(self, settings: ReaderSettings, vocabulary: int, width: int, kit: nn.Module) -> None:
        super().__init__()
        self.mixer = kit  # stored weights have this name
        self.refine = settings.refine  # `Model.run_at` may set another number
        self.embedding = nn.Embedding(vocabulary, READER_WIDTH)
        # Rotary positions let it see order at any length.
        self.attention = Attention(READER_WIDTH, READER_HEADS, READER_HEADS, rotary_base=10_000)
        self.hidden = nn.Linear(READER_WIDTH, settings.state_width)
        self.scores = linear(settings.state_width, settings.parts)  # scores start with variance 1
        if settings.refine:
            last = linear(REFINER_WIDTH, settings.parts, gain=0.1)  # adjustments start small
            self.refiner = nn.Sequential(nn.Linear(width + settings.state_width, REFINER_WIDTH), nn.GELU(), last)

    def forward(self, tokens: Tensor, layout: Layout) -> FirstVectors:
        with torch.autocast(tokens.device.type, enabled=False):  # the choice of parts is a close one
            x = self.embedding(tokens)
            x = x + self.attention(x, layout)
            state = _normed(F.gelu(self.hidden(x)))  # [rows, length, state_width]
            scores = self.scores(state)
            for _ in range(self.refine):
                so_far = self.mixer(scores, layout, is_final=False).vectors
                scores = scores + self.refiner(torch.cat([_normed(so_far), state], -1))
            first: FirstVectors = self.mixer(scores, layout, is_final=True)
            return first


def _normed(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])
