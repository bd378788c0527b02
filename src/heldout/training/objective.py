"""The loss of a batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from heldout.batches.packed import NO_LABEL, Batch

Losses = tuple[Tensor, Tensor | None]  # on the answers, and the sum of the model's own
Compute = Callable[[nn.Module, Batch], tuple[Any, ...]]  # losses, then perhaps values


def losses_and_values(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
    """With what the model's layers logged, and each of their losses, for the curves."""
    logits, extras = model(batch.tokens, batch.layout(), batch.answers)
    values = {f"loss/{name}": loss.detach() for name, loss in extras.losses.items()} | extras.logged
    return F.cross_entropy(logits.float(), batch.labels, ignore_index=NO_LABEL), extras.loss, values


def losses(model: nn.Module, batch: Batch) -> Losses:
    return losses_and_values(model, batch)[:2]


class Objective(nn.Module):
    def __init__(self, model: nn.Module, compute: Compute = losses_and_values) -> None:
        super().__init__()
        self.model, self.compute = model, compute
        self.values: dict[str, Tensor] = {}  # of the last batch

    def forward(self, batch: Batch, answer_weight: float = 1.0, extra_weight: float = 1.0) -> Tensor:
        loss, extra, *values = self.compute(self.model, batch)
        self.values = dict(*values)
        total: Tensor = loss * answer_weight if extra is None else loss * answer_weight + extra * extra_weight
        return total
