"""A model's parameters and work, from its settings alone. FLOPs are those of useful matrix products."""

from dataclasses import dataclass, replace
from typing import Any

from heldout.specs.design import ATTENTION, DENSE, Design, at_layer
from heldout.specs.model import ModelSettings


@dataclass(frozen=True)
class Load:
    vocabulary: int
    tokens: float
    answers: float  # tokens with a loss
    pairs: float  # of a query and a key that it may see


def _block_flops(design: Design, layer: int, load: Load) -> float:
    model = design.model
    if design.block:
        return 2 * load.tokens * at_layer(design.block, layer).token_products(model)
    mixer = design.mixer_at(layer)
    each = mixer.token_products(model) + design.feed_forward_at(layer).token_products(model)
    return 2 * (load.tokens * each + mixer.pair_products(model, load.tokens, load.pairs))


def _spared_products(design: Design) -> int:
    """What the last block does not compute for a token that is no answer."""
    last = design.model.layers - 1
    if design.block or not design.depth.ends_in_a_block() or design.feed_forward_at(last).needs_every_token():
        return 0
    return design.mixer_at(last).spared_products(design.model) + design.feed_forward_at(last).token_products(
        design.model
    )


def _pass_flops(design: Design, load: Load) -> float:
    own = 2 * load.tokens * design.depth.products(design.model.width)
    return sum(_block_flops(design, layer, load) for layer in design.depth.body(design.model.layers)) + own


def forward_flops(design: Design, load: Load, passes: int | None = None) -> float:
    """The logits are computed for answers only, and so is the end of the last block where that changes nothing."""
    model, body = design.model, design.depth.body(design.model.layers)
    ends = 2 * (load.tokens * design.front_end.products(model.width) + load.answers * model.width * load.vocabulary)
    spared = 2 * (load.tokens - load.answers) * _spared_products(design)
    once = sum(_block_flops(design, layer, load) for layer in range(model.layers) if layer not in body)
    return ends + once - spared + (passes or design.passes) * _pass_flops(design, load)


def training_flops(design: Design, load: Load, passes: int | None = None) -> float:
    """Going back costs twice what going forward does, where gradients go at all."""
    passes = passes or design.passes
    return 3 * forward_flops(design, load, passes) - 2 * design.depth.detached(passes) * _pass_flops(design, load)


def attention_flops(design: Design, load: Load, passes: int | None = None) -> float:
    """The part of `training_flops` that is built-in attention between tokens."""
    return training_flops(design, load, passes) - training_flops(design, replace(load, pairs=0), passes)


def _parameter_counts(design: Design, vocabulary: int, longest: int) -> list[int | None]:
    """None for each part that only building can tell."""
    model, layers = design.model, range(design.model.layers)
    slots: list[Any] = [design.block] if design.block else [design.mixer or ATTENTION, design.feed_forward or DENSE]
    norms = 1 + model.layers * ((0 if design.block else 2) + len(slots) * design.depth.sandwich_norms)
    return [
        *(at_layer(slot, layer).parameters(model, layer, longest) for slot in slots for layer in layers),
        norms * model.norm_weights,
        design.front_end.parameters(vocabulary, model.width),
        design.depth.parameters(model),
        design.position_scheme.parameters(model, longest),
        0 if model.tied else model.width * vocabulary,
    ]


def exact_parameters(design: Design, vocabulary: int, longest: int) -> int | None:
    """Of the one transformer. None if one of its parts has no formula."""
    counts = _parameter_counts(design, vocabulary, longest)
    return None if None in counts else sum(filter(None, counts))


def stated_parameters(design: Design, vocabulary: int, longest: int) -> int:
    """Of the parts that have a formula."""
    return sum(filter(None, _parameter_counts(design, vocabulary, longest)))


def body_parameters(design: Design, vocabulary: int, longest: int) -> int | None:
    """Exact, for the standard depth and the table, with the design's layers. None if one of them cannot tell."""
    usual = {slot: Design.model_fields[slot].default for slot in ("front_end", "depth")}
    return exact_parameters(design.model_copy(update=usual), vocabulary, longest)


def plain_parameters(model: ModelSettings, vocabulary: int, longest: int) -> int:
    """Exact, for the standard depth, the table, attention and the dense layer."""
    count = body_parameters(Design(model=model), vocabulary, longest)
    assert count is not None
    return count
