"""Front ends turn tokens into first vectors. The module named for a kind has its `build`."""

from importlib import import_module
from typing import NamedTuple

from torch import Tensor, nn

from heldout.study.front_ends import AnyFrontEnd


class FirstVectors(NamedTuple):
    vectors: Tensor  # [rows, length, width]
    loss: Tensor | None = None  # added to the training loss, already weighted
    parts: Tensor | None = None  # [rows, length, active]: the kit's parts that were chosen
    weights: Tensor | None = None  # [rows, length, active]


def build_front_end(settings: AnyFrontEnd, vocabulary: int, width: int) -> nn.Module:
    """A module that maps (tokens [rows, length], Layout) to FirstVectors."""
    module: nn.Module = import_module(f"{__name__}.{settings.kind}").build(settings, vocabulary, width)
    return module
