"""Optimizers. The module named for a kind has its `build`."""

import torch
from torch import Tensor, nn

from heldout.specs.model import TrainSettings


class Optimizer:
    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        self.settings = settings
        self.learning = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.state: dict[str, Tensor] = {}  # a checkpoint is copied into these, so all must exist from the start

    def update(self, gradients: dict[str, Tensor], rate: float | Tensor) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.learning.values(), self.settings.clip, foreach=True)
        self.update({name: value.grad for name, value in self.learning.items() if value.grad is not None}, rate)
        for value in self.learning.values():
            value.grad = None
