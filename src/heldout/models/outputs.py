"""What every model is, and what it returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heldout.models.attention import Layout


class FirstVectors(NamedTuple):
    vectors: Tensor  # [rows, length, width]
    loss: Tensor | None = None  # added to the training loss, already weighted
    parts: Tensor | None = None  # [rows, length, active]: the kit's parts that were chosen
    weights: Tensor | None = None  # [rows, length, active]


class Extras(NamedTuple):
    first: FirstVectors
    losses: dict[str, Tensor]  # already weighted
    statistics: dict[str, Tensor]  # sums over the batch's real tokens

    @property
    def loss(self) -> Tensor | None:
        return torch.stack(list(self.losses.values())).sum() if self.losses else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.first, name)


class Model(nn.Module):
    def forward(self, tokens: Tensor, layout: Layout, answers: Tensor) -> tuple[Tensor, Extras]:
        """Logits [len(answers), vocabulary] at those flat indices of `tokens` [rows, length]."""
        raise NotImplementedError

    def after_step(self) -> None:
        """For weights that follow something other than their gradient."""
