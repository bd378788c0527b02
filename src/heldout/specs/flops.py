"""A model's parameters and work, from its settings alone. FLOPs are those of useful matrix products."""

from dataclasses import dataclass

from heldout.specs.design import Design
from heldout.specs.model import ModelSettings


@dataclass(frozen=True)
class Load:
    vocabulary: int
    tokens: float
    answers: float  # tokens with a loss
    pairs: float  # of a query and a key that it may see


def _before_attention(model: ModelSettings) -> int:
    return model.width * (model.width + 2 * model.kv_width)


def _after_attention(model: ModelSettings) -> int:
    return model.width * (model.width + (3 if model.activation == "swiglu" else 2) * model.hidden_width)


def _block_flops(model: ModelSettings, load: Load) -> float:
    return 2 * (load.tokens * (_before_attention(model) + _after_attention(model)) + load.pairs * 2 * model.width)


def _pass_flops(design: Design, load: Load) -> float:
    own = 2 * load.tokens * design.depth.products(design.model.width)
    return design.body_layers * _block_flops(design.model, load) + own


def forward_flops(design: Design, load: Load, passes: int | None = None) -> float:
    """The last block's output and feed-forward, and the logits, are computed for answers only."""
    model = design.model
    ends = 2 * (load.tokens * design.front_end.products(model.width) + load.answers * model.width * load.vocabulary)
    spared = 2 * (load.tokens - load.answers) * _after_attention(model) * design.depth.ends_in_a_block()
    once = (model.layers - design.body_layers) * _block_flops(model, load)
    return ends + once - spared + (passes or design.passes) * _pass_flops(design, load)


def training_flops(design: Design, load: Load, passes: int | None = None) -> float:
    """Going back costs twice what going forward does, where gradients go at all."""
    passes = passes or design.passes
    return 3 * forward_flops(design, load, passes) - 2 * design.depth.detached(passes) * _pass_flops(design, load)


def plain_parameters(model: ModelSettings, vocabulary: int, longest: int) -> int:
    """Exact, for the standard depth and the table."""
    norm = model.width * (2 if model.norm == "layer" else 1)
    ends = model.width * (vocabulary * (1 if model.tied else 2) + longest * (model.positions == "learned"))
    return model.layers * (_before_attention(model) + _after_attention(model) + 2 * norm) + norm + ends
