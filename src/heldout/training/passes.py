"""What happens from pass to pass in a looped model: adaptive exit, and convergence."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.attention import Layout, select
from heldout.models.depths.loop import Loop, State
from heldout.models.outputs import Extras
from heldout.models.transformer import Transformer
from heldout.training.batches import Batch


def loop_of(model: nn.Module) -> Loop:
    assert isinstance(model.depth, Loop)
    return model.depth


def _each_pass(model: Transformer, x: Tensor, layout: Layout, answers: Tensor) -> Iterator[tuple[State, Tensor]]:
    """Each state from the one before the first pass, with the log-probabilities that stopping there would give."""
    for state in loop_of(model).states(model.stack, x, layout):
        yield state, model.logits(loop_of(model).finish(model.stack, state, layout, answers)).log_softmax(-1)


def _kl(before: Tensor, after: Tensor) -> Tensor:
    return (before.exp() * (before - after)).sum(-1)


class AdaptiveExit(nn.Module):
    """Each token takes its answer from the first pass that changes it by less than a KL of `threshold`.

    Later tokens still attend to every pass of the earlier ones, as they would with an exact cache.
    """

    def __init__(self, model: Transformer, threshold: float) -> None:
        super().__init__()
        self.model, self.threshold = model, threshold
        self.passes = self.tokens = 0

    def forward(self, tokens: Tensor, layout: Layout, answers: Tensor) -> tuple[Tensor, Extras]:
        x, extras = self.model.embed(tokens, layout)
        passes = _each_pass(self.model, x, layout, answers)
        _, unread = next(passes)
        chosen = torch.full_like(unread, -math.log(unread.shape[-1]))  # before any pass, all tokens are as likely
        going = torch.ones_like(answers, dtype=torch.bool)
        self.tokens += len(answers)
        for _, now in passes:
            self.passes += int(going.sum())
            settled = _kl(chosen, now) < self.threshold
            chosen, going = torch.where(going[:, None], now, chosen), going & ~settled
            if not going.any():
                break
        return chosen, extras


@torch.no_grad()
def convergence(
    model: Transformer, batches: list[Batch], trained_passes: int, between: Callable[[], None]
) -> dict[str, float]:
    """For each pass, as `name@pass` and `name_p95@pass`: measures over the answer tokens, in float64."""
    model.double().eval()
    values: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    for batch in batches:
        layout, directions = batch.layout(), []
        before = last_chances = torch.empty(0)
        for number, (state, chances) in enumerate(
            _each_pass(model, model.embed(batch.tokens, layout)[0], layout, batch.answers)
        ):
            between()
            now = select(state.held, batch.answers) / state.scale
            directions.append(F.normalize(now, dim=-1, eps=1e-300))
            if number:
                step = (now - before).norm(dim=-1)
                measured = {
                    "state_rms": now.square().mean(-1).sqrt(),
                    "raw_step": step,
                    "relative_step": step / now.norm(dim=-1),
                    "direction_step": (directions[-1] - directions[-2]).norm(dim=-1),
                    "kl": _kl(last_chances, chances),
                    "top_change": (last_chances.argmax(-1) != chances.argmax(-1)).double(),
                    "loss": F.nll_loss(chances, batch.labels, reduction="none"),
                }
                for name, per_token in measured.items():
                    values[name, number].append(per_token)
            before, last_chances = now, chances
        for number, direction in enumerate(directions[1:], 1):
            values["drift", number].append((direction - directions[trained_passes]).norm(dim=-1))
    found = {}
    for (name, number), parts in values.items():
        found[f"{name}@{number}"] = float(torch.cat(parts).mean())
        found[f"{name}_p95@{number}"] = float(torch.cat(parts).quantile(0.95))
    return {name: value for name, value in found.items() if math.isfinite(value)}
