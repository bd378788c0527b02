"""AbbIE-C: the next state is B(h). With one pass it is the standard transformer."""

from collections.abc import Iterator

from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.depths.looped import LoopedDepth, State
from heldout.models.stack import Stack


class AbbieC(LoopedDepth):
    def states(self, stack: Stack, x: Tensor, layout: Layout) -> Iterator[State]:
        yield State(x := stack.run(x, layout, self.head))
        for _ in range(self.passes):
            yield State(x := stack.run(x, layout, self.body))


build = AbbieC
