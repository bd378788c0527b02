"""The one transformer: pre-norm and decoder-only, with a front end and a depth scheme plugged in."""

import torch
from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.outputs import Extras, FirstVectors, Model
from heldout.models.stack import Stack
from heldout.models.weights import linear, rows, seeded
from heldout.specs.design import Design


class Transformer(Model):
    def __init__(self, design: Design, vocabulary: int, longest: int) -> None:
        super().__init__()
        settings, self.longest = design.model, longest
        self.can_cache = design.can_cache
        # Each part has a stream of its own, so one seed gives every arm the same body.
        with seeded(design.seed, "front end"):
            self.front_end: nn.Module = design.front_end.module().build(design.front_end, vocabulary, settings.width)
        with seeded(design.seed, "blocks"):
            self.stack = Stack(design)
        with seeded(design.seed, "feed-forward"):
            for block in self.stack.blocks if design.feed_forward else ():
                assert design.feed_forward
                block.feed_forward = design.feed_forward.module().build(design.feed_forward, settings.width)
        with seeded(design.seed, "ends"):
            self.output = None if settings.tied else linear(settings.width, vocabulary)
            self.positions = rows(longest, settings.width) if settings.positions == "learned" else None
        with seeded(design.seed, "depth"):
            self.depth: nn.Module = design.depth.module().build(design, longest)

    def forward(self, tokens: Tensor, layout: Layout, answers: Tensor) -> tuple[Tensor, Extras]:
        x, extras = self.embed(tokens, layout)
        return self.logits(self.depth(self.stack, x, layout, answers)), extras

    def embed(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Extras]:
        given = self.front_end(tokens, layout)
        first = given if isinstance(given, FirstVectors) else FirstVectors(given)
        x = first.vectors.to(self.stack.norm.weight.dtype)
        x = x if self.positions is None else x + nn.functional.embedding(layout.positions, self.positions)
        return x, Extras(first, {} if first.loss is None else {"front_end": first.loss}, layout.statistics)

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
