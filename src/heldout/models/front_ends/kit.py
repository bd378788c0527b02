"""A shared kit of parts, of which each token mixes its best few."""

import math

import torch
from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.outputs import FirstVectors
from heldout.models.weights import rows
from heldout.specs.front_ends import KitSettings


class Kit(nn.Module):
    def __init__(self, settings: KitSettings, width: int) -> None:
        super().__init__()
        self.active, self.balance = settings.active, settings.balance
        self.rows = rows(settings.parts, width, settings.learns)

    def forward(self, scores: Tensor, layout: Layout, is_final: bool = True) -> FirstVectors:
        """`scores` is [rows, length, parts], in float32. Only the final choice is balanced."""
        best, parts = scores.topk(self.active, dim=-1, sorted=False)
        weights = best.softmax(-1)
        # An even mix of k random rows is sqrt(k) times smaller than one row.
        mix = torch.zeros_like(scores).scatter(-1, parts, weights * math.sqrt(self.active))
        loss = self._balance_loss(scores, parts, layout) if self.training and self.balance and is_final else None
        if is_final and not self.training:
            layout.statistics["kit_weights"] = mix[layout.real].sum(0) / math.sqrt(self.active)
        return FirstVectors(mix @ self.rows, loss, parts, weights)

    def _balance_loss(self, scores: Tensor, parts: Tensor, layout: Layout) -> Tensor:
        """The Switch Transformer's: `balance` when the parts are used evenly, and more when they are not."""
        chosen = torch.zeros_like(scores).scatter(-1, parts, 1 / self.active)
        share = layout.share
        load, chance = ((each * share).sum((0, 1)) for each in (chosen, scores.softmax(-1)))
        return self.balance * len(load) * (load * chance).sum()
