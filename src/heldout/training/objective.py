"""The loss of a batch."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from heldout.batches.packed import NO_LABEL, Batch

Losses = tuple[Tensor, Tensor | None, dict[str, Tensor]]
Compute = Callable[[nn.Module, Batch], Losses]


def losses(model: nn.Module, batch: Batch) -> Losses:
    """The loss on the answers, the sum of the model's own, and for the curves each of those and all that is logged."""
    logits, extras = model(batch.tokens, batch.layout(), batch.answers)
    values = {f"loss/{name}": loss.detach() for name, loss in extras.losses.items()} | extras.logged
    return F.cross_entropy(logits.float(), batch.labels, ignore_index=NO_LABEL), extras.loss, values


class Objective(nn.Module):
    def __init__(self, model: nn.Module, compute: Compute = losses) -> None:
        super().__init__()
        self.model, self.compute = model, compute
        self.values: dict[str, Tensor] = {}  # of the last batch

    def forward(self, batch: Batch, answer_weight: float = 1.0, extra_weight: float = 1.0) -> Tensor:
        loss, extra, self.values = self.compute(self.model, batch)
        total: Tensor = loss * answer_weight if extra is None else loss * answer_weight + extra * extra_weight
        return total
