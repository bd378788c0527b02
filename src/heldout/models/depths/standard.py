"""Each layer once."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.stack import Stack
from heldout.specs.design import Design


class Standard(nn.Module):
    def forward(self, stack: Stack, x: Tensor, layout: Layout, only: Tensor) -> Tensor:
        hidden: Tensor = stack.norm(stack.run(x, layout, range(len(stack.blocks)), only))
        return hidden


def build(design: Design, longest: int) -> nn.Module:
    return Standard()
