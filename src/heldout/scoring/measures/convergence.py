"""How the state moves from pass to pass."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from heldout.batches.packed import Batch
from heldout.models.attention import select
from heldout.models.building import build_model
from heldout.models.transformer import Transformer, device_of
from heldout.scoring.passes import each_pass, kl_between
from heldout.scoring.scorer import Scorer
from heldout.specs.measures import CONVERGENCE_TOKENS, Convergence
from heldout.tasks.examples import random_stream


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
        x, _ = model.embed(batch.tokens, layout)
        for number, (state, chances) in enumerate(each_pass(model, x, layout, batch.answers)):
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
                    "kl": kl_between(last_chances, chances),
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


def measure(settings: Convergence, trained: Transformer, scorer: Scorer) -> dict[str, Any]:
    examples, device, run = scorer.sets["held_out"], device_of(trained), scorer.run
    order = random_stream(0).permutation(len(examples))
    size = int(np.searchsorted(np.cumsum(examples.answer_lengths[order]), CONVERGENCE_TOKENS, "right"))
    batches = [examples.batch(chunk, device) for chunk in examples.in_chunks(order[: max(1, size)])]
    found: dict[str, float] = {}
    untrained = build_model(run, scorer.dataset).to(device)
    assert isinstance(untrained, Transformer)
    for prefix, model in (("", trained), ("untrained_", untrained)):
        model.run_at({"passes": settings.convergence})
        found |= {prefix + k: v for k, v in convergence(model, batches, run.depth.body_runs(), scorer.between).items()}
    return {"metrics": found}
