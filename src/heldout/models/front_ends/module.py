"""The user's own front end."""

from typing import Any

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.user_module import build_user_module
from heldout.specs.user_module import UserModule


class OwnFrontEnd(nn.Module):
    def __init__(self, settings: UserModule, vocabulary: int, width: int) -> None:
        super().__init__()
        self.own = build_user_module(settings, vocabulary, width)

    def forward(self, tokens: Tensor, layout: Layout) -> Any:
        return self.own(tokens, layout)


build = OwnFrontEnd
