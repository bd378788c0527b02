"""A feed-forward layer whose output is a sparse mix of a shared kit of parts.

It has as many parameters as a dense layer whose hidden width is `parts`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class Settings:
    parts: int = 256
    active: int = 8


class KitFeedForward(nn.Module):
    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__()
        self.active = settings.active
        self.scores = nn.Linear(width, settings.parts, bias=False)
        self.kit = nn.Parameter(torch.randn(settings.parts, width) * width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.scores(x).float()  # [..., parts]
        best, parts = scores.topk(self.active, dim=-1)
        mix = torch.zeros_like(scores).scatter(-1, parts, best.softmax(-1) * self.active**0.5)
        return mix @ self.kit


def build(settings: Settings, width: int) -> nn.Module:
    return KitFeedForward(settings, width)
