"""The one transformer: pre-norm and decoder-only, with a front end and a depth scheme plugged in."""

import torch
from torch import Tensor, nn

from heldout.data.datasets import DataSet
from heldout.models.attention import Layout
from heldout.models.layers import fill_slots
from heldout.models.outputs import Extras, FirstVectors, Model
from heldout.models.positions import Positions
from heldout.models.stack import Stack
from heldout.models.weights import linear, seeded
from heldout.specs.at import At
from heldout.specs.design import Design


class Transformer(Model):
    def __init__(self, design: Design, vocabulary: int, longest: int) -> None:
        super().__init__()
        settings, self.longest = design.model, longest
        self.hidden_weights, self.dropout = design.learner.hidden_weights, settings.dropout
        self.can_cache, self.slots_of = design.can_cache, design.slots_of_at()
        # Each part has a stream of its own, so one seed gives every arm the same body.
        with seeded(design.seed, "front end"):
            self.front_end: nn.Module = design.front_end.module().build(design.front_end, vocabulary, settings.width)
        with seeded(design.seed, "positions"):
            self.position_scheme: Positions = design.position_scheme.module().build(settings, longest)
        with seeded(design.seed, "blocks"):
            self.stack = Stack(design, self.position_scheme)
        fill_slots(self.stack, design, longest, self.position_scheme)
        with seeded(design.seed, "ends"):
            self.output = None if settings.tied else linear(settings.width, vocabulary)
            self.positions = self.position_scheme.first_rows()
        with seeded(design.seed, "depth"):
            self.depth: nn.Module = design.depth.module().build(design, longest)

    def forward(self, tokens: Tensor, layout: Layout, answers: Tensor) -> tuple[Tensor, Extras]:
        x, extras = self.embed(tokens, layout)
        return self.logits(self.depth(self.stack, x, layout, answers)), extras

    def run_at(self, at: At) -> None:
        for key, value in at.items():
            setattr(self.get_submodule(self.slots_of[key]), key, value)

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.stack.blocks)

    def embed(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Extras]:
        layout.shared = {}  # it may have served other weights before
        given = self.front_end(tokens, layout)
        first = given if isinstance(given, FirstVectors) else FirstVectors(given)
        x = first.vectors.to(self.stack.norm.weight.dtype)
        x = self.position_scheme(x, layout, self.positions)
        x = nn.functional.dropout(x, self.dropout, self.training) if self.dropout else x
        return x, Extras(first, {} if first.loss is None else {"front_end": first.loss}, layout.statistics)

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.output.weight if self.output else self.front_end.get_parameter("rows")
        if self.training:
            return nn.functional.linear(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):  # an answer may hang on two close logits
            return nn.functional.linear(hidden.to(weight.dtype), weight)


def build(design: Design, dataset: DataSet) -> Transformer:
    return Transformer(design, dataset.vocabulary_size, dataset.longest)


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
