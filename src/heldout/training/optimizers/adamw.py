"""Fused AdamW, on torch's functional form.

torch's `Optimizer` class would import the compiler, which costs every worker about 2 seconds and 70 MB.
"""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from heldout.specs.model import TrainSettings
from heldout.training.optimizers import Optimizer

_KINDS = ("mean", "square", "steps")


class AdamW(Optimizer):
    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        for name, value in self.learning.items():
            self.state[f"mean/{name}"], self.state[f"square/{name}"] = torch.zeros_like(value), torch.zeros_like(value)
            self.state[f"steps/{name}"] = torch.zeros((), device=value.device)

    def update(self, gradients: dict[str, Tensor], rate: float | Tensor) -> None:
        self._fused(gradients, rate, None)

    def update_unless(self, failed: Tensor, gradients: dict[str, Tensor], rate: float | Tensor) -> None:
        """The fused kernel reads `failed` itself. A subclass's own `update` does not."""
        if type(self).update is AdamW.update:
            self._fused(gradients, rate, failed)
        else:
            super().update_unless(failed, gradients, rate)

    def _fused(self, gradients: dict[str, Tensor], rate: float | Tensor, failed: Tensor | None) -> None:
        settings = self.settings
        for decays in (True, False):
            names = [name for name, one in gradients.items() if (one.ndim > 1 or settings.decay_on == "all") == decays]
            decay = settings.weight_decay if decays else 0.0
            if settings.decay_as == "l2":
                for name in names:
                    gradients[name].add_(self.learning[name], alpha=decay)
            means, squares, steps = ([self.state[f"{kind}/{name}"] for name in names] for kind in _KINDS)
            adamw(
                [self.learning[name] for name in names],
                [gradients[name] for name in names],
                means,
                squares,
                [],
                steps,
                fused=True,
                found_inf=failed,
                amsgrad=False,
                maximize=False,
                beta1=settings.beta1,
                beta2=settings.beta2,
                lr=rate,
                weight_decay=decay if settings.decay_as == "decoupled" else 0.0,
                eps=1e-8,
            )


build = AdamW
