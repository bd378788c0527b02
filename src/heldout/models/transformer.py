"""The one transformer: pre-norm, decoder-only, with a front end plugged in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from heldout.models.attention import Attention, Layout, select
from heldout.models.front_ends import FirstVectors, build_front_end
from heldout.models.weights import linear, rows
from heldout.study.model import ModelSettings
from heldout.study.runs import RunSettings
from heldout.study.settings import digest


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, hidden = settings.width, settings.width * settings.feed_forward
        gain = (2 * settings.layers) ** -0.5  # all branches together add about as much at any depth
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, settings.heads, settings.positions == "rotary", gain)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(linear(width, hidden), nn.GELU(), linear(hidden, width, gain))

    def forward(self, x: Tensor, layout: Layout, only: Tensor | None = None) -> Tensor:
        x = select(x, only) + self.attention(self.attention_norm(x), layout, only)
        result: Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return result


class Transformer(nn.Module):
    def __init__(self, run: RunSettings, vocabulary: int, longest: int) -> None:
        super().__init__()
        settings = run.model
        # Each part has a stream of its own, so one seed gives every arm the same body.
        with _seeded(run.seed, "front end"):
            self.front_end = build_front_end(run.front_end, vocabulary, settings.width)
        with _seeded(run.seed, "blocks"):
            self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        with _seeded(run.seed, "ends"):
            self.norm = nn.LayerNorm(settings.width)
            self.output = linear(settings.width, vocabulary)
            self.positions = rows(longest, settings.width) if settings.positions == "learned" else None

    def forward(self, tokens: Tensor, layout: Layout, answers: Tensor) -> tuple[Tensor, FirstVectors]:
        """Logits [len(answers), vocabulary] at those flat indices of `tokens` [rows, length]."""
        first: FirstVectors = self.front_end(tokens, layout)
        x = first.vectors.float()
        if self.positions is not None:
            x = x + nn.functional.embedding(layout.positions, self.positions)
        for block in self.blocks[:-1]:
            x = block(x, layout)
        x = self.blocks[-1](x, layout, answers)
        with torch.autocast(x.device.type, enabled=False):  # an answer may hang on two close logits
            return self.output(self.norm(x)), first

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


@contextmanager
def _seeded(seed: int, part: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(digest([seed, part])[:8], 16))
        yield
