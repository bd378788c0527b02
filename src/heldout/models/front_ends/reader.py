"""A small reader that scores the parts from context. A kit mixes the best few, and its dense control all."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.attention import Layout
from heldout.models.front_ends.kit import Kit
from heldout.models.mixers.attention import Attention
from heldout.models.outputs import FirstVectors
from heldout.models.positions.rotary import Rotary
from heldout.models.weights import linear, rows
from heldout.specs.design import ATTENTION
from heldout.specs.front_ends import READER_HEADS, READER_WIDTH, REFINER_WIDTH, KitSettings, ReaderSettings
from heldout.specs.model import ModelSettings


class DenseKit(nn.Module):
    def __init__(self, parts: int, width: int) -> None:
        super().__init__()
        self.rows = rows(parts, width)

    def forward(self, scores: Tensor, layout: Layout, is_final: bool) -> FirstVectors:
        return FirstVectors(scores @ self.rows * len(self.rows) ** -0.5)


class ReaderFrontEnd(nn.Module):
    def __init__(self, settings: ReaderSettings, vocabulary: int, width: int) -> None:
        super().__init__()
        # Stored weights call the kit `mixer`.
        self.mixer = Kit(settings, width) if isinstance(settings, KitSettings) else DenseKit(settings.parts, width)
        self.refine = settings.refine  # `Model.run_at` may set another number
        self.embedding = nn.Embedding(vocabulary, READER_WIDTH)
        shape = ModelSettings(width=READER_WIDTH, heads=READER_HEADS)
        self.attention = Attention(ATTENTION, READER_WIDTH, shape, Rotary(shape, 0), gain=1)  # order at any length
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


build = ReaderFrontEnd
