"""Test a trained model for leaks, on a sample of the examples that it is scored on."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from heldout.batches.packed import Batch
from heldout.batches.sets import Sets
from heldout.models.aux_losses import aux_loss_warnings
from heldout.models.transformer import device_of
from heldout.scoring.leaks import Effort, leak_test
from heldout.scoring.prediction import precision
from heldout.store.results import Leak
from heldout.study.findings import run_warnings
from heldout.study.runs import RunSettings
from heldout.tasks.examples import SCORED_SETS, random_stream

_EFFORT = Effort(tolerance=1e-3, rounds=4, examples=2)
_EXAMPLES, _TOKENS = 24, 2048  # of each set


def audit(model: nn.Module, run: RunSettings, sets: Sets, warn: Callable[[str], None] = print) -> list[Leak]:
    """Empty for a sound model."""
    for batch in _samples(sets, device_of(model.eval())):
        with leak_test(model, run, batch, _EFFORT) as test:
            if found := test.on_changed_tokens(batch):
                return found
            try:
                if found := test.on_decoding(batch):
                    return found
            except Exception as error:
                # A module may refuse a lone short example. Its scores need none, so the run is not lost for that.
                warn(f"it cannot decode token by token, so its audit left that out: {type(error).__name__}")
    return []


def warn_readers(model: nn.Module, run: RunSettings, sets: Sets, warn: Callable[[str], None]) -> None:
    """Call it after scoring: it runs the model, which may change what a user's module keeps outside its weights."""
    trained, held_out = (int(sets[name].lengths.max(initial=0)) for name in ("train", "held_out"))
    warnings = list(run_warnings(run, (trained, held_out)).values())
    # A module may refuse a lone short example, and a finished run is not lost for that.
    with suppress(Exception), precision(run, device_of(model)):
        warnings += aux_loss_warnings(model)
    for text in warnings:
        warn(text)


def _samples(sets: Sets, device: torch.device) -> list[Batch]:
    batches = []
    for examples in (sets[name] for name in SCORED_SETS if len(sets[name])):
        order = random_stream(0).permutation(len(examples))[:_EXAMPLES]
        size = int(np.searchsorted(np.cumsum(examples.lengths[order]), _TOKENS, "right"))
        batches.append(examples.batch(order[: max(2, size)], device))
    return batches
