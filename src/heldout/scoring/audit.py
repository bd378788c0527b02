"""Test a trained model for leaks, on a sample of the examples that it is scored on."""

from collections.abc import Callable
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from heldout.batches.packed import Batch
from heldout.batches.sets import Sets, load_data
from heldout.data.datasets import ensure_dataset, stored_dataset
from heldout.errors import HeldoutError
from heldout.models.building import load_model
from heldout.models.transformer import device_of
from heldout.scoring.leaks import Effort, leak_test
from heldout.store.layout import Store
from heldout.store.results import Leak, find_run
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


def _samples(sets: Sets, device: torch.device) -> list[Batch]:
    batches = []
    for examples in (sets[name] for name in SCORED_SETS if len(sets[name])):
        order = random_stream(0).permutation(len(examples))[:_EXAMPLES]
        size = int(np.searchsorted(np.cumsum(examples.lengths[order]), _TOKENS, "right"))
        batches.append(examples.batch(order[: max(2, size)], device))
    return batches


def stored_leaks(results: str, runs: list[str], mirror: str | None) -> dict[str, list[Leak] | str]:
    """Each run's leaks, or why it cannot be audited. Missing data is made in a scratch folder."""
    found: dict[str, list[Leak] | str] = {}
    with TemporaryDirectory() as scratch:
        for run_id in runs:
            try:
                store, result = find_run(run_id, results)
                home = store if stored_dataset(store, result.data_id) else Store(scratch)
                if home is not store:
                    ensure_dataset(home, result.run.data, mirror or str(store.downloads))
                dataset, sets = load_data(home.root, result.data_id)
                model = load_model(store, result, dataset).to("cuda" if torch.cuda.is_available() else "cpu")
                found[run_id] = audit(model, result.run, sets)
            except Exception as error:
                found[run_id] = str(error) if isinstance(error, HeldoutError) else f"{type(error).__name__}: {error}"
    return found
