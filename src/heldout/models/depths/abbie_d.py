"""AbbIE-D: the next state is B(h) + h. B has residuals of its own, so read literally the state doubles each pass."""

from collections.abc import Iterator

from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.depths.looped import LoopedDepth, State
from heldout.models.stack import Norm, Stack
from heldout.specs import depths
from heldout.specs.design import Design

_DOUBLING = ("literal", "skip_between_passes", "norm_before_tail")


class AbbieD(LoopedDepth):
    def __init__(self, design: Design, longest: int) -> None:
        super().__init__(design, longest)
        assert isinstance(design.depth, depths.AbbieD)
        self.reading = design.depth.reading
        if self.reading in ("norm_before_tail", "ends_in_norm"):
            self.norm = Norm(design.model)

    def states(self, stack: Stack, x: Tensor, layout: Layout) -> Iterator[State]:
        first = held = stack.run(x, layout, self.head)
        yield State(held, scale := 1.0)
        for _ in range(self.passes):
            passed = State(stack.run(held, layout, self.body, scale=scale), scale)
            if self.reading == "anchored":
                held = passed.held + first
            elif self.reading == "ends_in_norm":
                held = held + self.norm(passed.held)
            else:
                held = (held + passed.held) / 2
                scale /= 2 if self.reading in _DOUBLING else 1
            yield passed if self.reading == "skip_between_passes" else State(held, scale)

    def finish(self, stack: Stack, state: State, layout: Layout, only: Tensor) -> Tensor:
        if self.reading == "norm_before_tail":
            state = State(self.norm(*state))
        return super().finish(stack, state, layout, only)


build = AbbieD
