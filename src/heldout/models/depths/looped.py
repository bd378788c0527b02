"""Head once, Body r times, Tail once: what the looped schemes share."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.stack import Stack
from heldout.specs.depths import Looped
from heldout.specs.design import Design


class State(NamedTuple):
    held: Tensor  # [rows, length, width]: the true state times `scale`
    scale: float = 1.0


class LoopedDepth(nn.Module):
    def __init__(self, design: Design, longest: int) -> None:
        super().__init__()
        assert isinstance(design.depth, Looped)
        self.passes = design.depth.passes  # `Model.run_at` may set another number
        layers, end = range(design.model.layers), design.model.layers - design.depth.tail
        self.head, self.body, self.tail = layers[: design.depth.head], layers[design.depth.head : end], layers[end:]

    def states(self, stack: Stack, x: Tensor, layout: Layout) -> Iterator[State]:
        """The state before the first pass, then after each. Here the next is B(h), which is AbbIE-C."""
        yield State(x := stack.run(x, layout, self.head))
        for _ in range(self.passes):
            yield State(x := stack.run(x, layout, self.body))

    def finish(self, stack: Stack, state: State, layout: Layout, only: Tensor) -> Tensor:
        hidden: Tensor = stack.norm(stack.run(state.held, layout, self.tail, only, state.scale), state.scale)
        return hidden

    def forward(self, stack: Stack, x: Tensor, layout: Layout, only: Tensor) -> Tensor:
        return self.finish(stack, deque(self.states(stack, x, layout), maxlen=1)[0], layout, only)


build = LoopedDepth
