"""The user's own depth scheme, which gives the state of every token before the last norm."""

from torch import Tensor, nn

from heldout.models.attention import Layout, select
from heldout.models.stack import Stack
from heldout.models.user_module import build_user_module
from heldout.specs.design import Design
from heldout.specs.user_module import UserModule


class OwnDepth(nn.Module):
    def __init__(self, design: Design, longest: int) -> None:
        super().__init__()
        assert isinstance(design.depth, UserModule)
        self.own: nn.Module = build_user_module(design.depth, design.model.width, design.model.layers)

    def forward(self, stack: Stack, x: Tensor, layout: Layout, only: Tensor) -> Tensor:
        hidden: Tensor = stack.norm(select(self.own(list(stack.blocks), x, layout), only))
        return hidden


build = OwnDepth
