"""What a looped model would answer after each of its passes."""

from collections.abc import Iterator

from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.depths.looped import LoopedDepth, State
from heldout.models.transformer import Transformer


def each_pass(model: Transformer, x: Tensor, layout: Layout, answers: Tensor) -> Iterator[tuple[State, Tensor]]:
    """Each state from the one before the first pass, with the log-probabilities that stopping there would give."""
    depth = model.depth
    assert isinstance(depth, LoopedDepth)
    for state in depth.states(model.stack, x, layout):
        yield state, model.logits(depth.finish(model.stack, state, layout, answers)).log_softmax(-1)


def kl_between(before: Tensor, after: Tensor) -> Tensor:
    return (before.exp() * (before - after)).sum(-1)
