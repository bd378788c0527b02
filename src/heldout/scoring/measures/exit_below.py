"""Adaptive exit."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.outputs import Extras
from heldout.models.transformer import Transformer
from heldout.scoring.passes import each_pass, kl_between
from heldout.scoring.scorer import Scorer
from heldout.specs.measures import ExitBelow
from heldout.tasks.examples import SCORED_SETS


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
        passes = each_pass(self.model, x, layout, answers)
        _, unread = next(passes)
        chosen = torch.full_like(unread, -math.log(unread.shape[-1]))  # before any pass, all tokens are as likely
        going = torch.ones_like(answers, dtype=torch.bool)
        self.tokens += len(answers)
        for _, now in passes:
            self.passes += int(going.sum())
            settled = kl_between(chosen, now) < self.threshold
            chosen, going = torch.where(going[:, None], now, chosen), going & ~settled
            if not going.any():
                break
        return chosen, extras


def measure(settings: ExitBelow, model: Transformer, scorer: Scorer) -> dict[str, Any]:
    content = {}
    for name in SCORED_SETS:  # the held-out set is last, and its passes are the ones kept
        content[name] = scorer.answers(exiting := AdaptiveExit(model, settings.exit_below), name)
    return content | {"metrics": {"mean_passes": exiting.passes / exiting.tokens}}
