"""The loss of a batch."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from heldout.batches.packed import NO_LABEL, Batch

Losses = tuple[Tensor, Tensor | None]  # on the answers, and the sum of the model's own


def losses(model: nn.Module, batch: Batch) -> Losses:
    logits, extras = model(batch.tokens, batch.layout(), batch.answers)
    return F.cross_entropy(logits.float(), batch.labels, ignore_index=NO_LABEL), extras.loss


class Objective(nn.Module):
    def __init__(self, model: nn.Module, compute: Callable[[nn.Module, Batch], Losses] = losses) -> None:
        super().__init__()
        self.model, self.compute = model, compute

    def forward(self, batch: Batch, answer_weight: float = 1.0, extra_weight: float = 1.0) -> Tensor:
        loss, extra = self.compute(self.model, batch)
        return loss * answer_weight if extra is None else loss * answer_weight + extra * extra_weight
