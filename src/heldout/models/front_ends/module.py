"""The user's own front end, which may return its vectors bare."""

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.front_ends import FirstVectors
from heldout.models.user_module import build_user_module
from heldout.study.plugins import UserModule


class OwnFrontEnd(nn.Module):
    def __init__(self, settings: UserModule, vocabulary: int, width: int) -> None:
        super().__init__()
        self.own = build_user_module(settings, vocabulary, width)

    def forward(self, tokens: Tensor, layout: Layout) -> FirstVectors:
        given = self.own(tokens, layout)
        return given if isinstance(given, FirstVectors) else FirstVectors(given)


build = OwnFrontEnd
