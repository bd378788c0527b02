"""The one transformer: pre-norm and decoder-only, with a front end and a depth scheme plugged in."""

import torch
from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.depths import build_depth
from heldout.models.front_ends import FirstVectors, build_front_end
from heldout.models.stack import Stack
from heldout.models.user_module import build_user_module
from heldout.models.weights import linear, rows, seeded
from heldout.study.design import Design


class Transformer(nn.Module):
    def __init__(self, design: Design, vocabulary: int, longest: int) -> None:
        super().__init__()
        settings, self.longest = design.model, longest
        self.is_built_in = not design.modules()
        # Each part has a stream of its own, so one seed gives every arm the same body.
        with seeded(design.seed, "front end"):
            self.front_end = build_front_end(design.front_end, vocabulary, settings.width)
        with seeded(design.seed, "blocks"):
            self.stack = Stack(design)
        with seeded(design.seed, "feed-forward"):
            for block in self.stack.blocks if design.feed_forward else ():
                assert design.feed_forward
                block.feed_forward = build_user_module(design.feed_forward, settings.width)
        with seeded(design.seed, "ends"):
            self.output = None if settings.tied else linear(settings.width, vocabulary)
            self.positions = rows(longest, settings.width) if settings.positions == "learned" else None
        with seeded(design.seed, "depth"):
            self.depth = build_depth(design, longest)

    def forward(self, tokens: Tensor, layout: Layout, answers: Tensor) -> tuple[Tensor, FirstVectors]:
        """Logits [len(answers), vocabulary] at those flat indices of `tokens` [rows, length]."""
        x, first = self.embed(tokens, layout)
        return self.logits(self.depth(self.stack, x, layout, answers)), first

    def embed(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, FirstVectors]:
        first: FirstVectors = self.front_end(tokens, layout)
        x = first.vectors.to(self.stack.norm.weight.dtype)
        return (x if self.positions is None else x + nn.functional.embedding(layout.positions, self.positions)), first

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.output.weight if self.output else self.front_end.get_parameter("rows")
        if self.training:
            return nn.functional.linear(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):  # an answer may hang on two close logits
            return nn.functional.linear(hidden.to(weight.dtype), weight)


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
