"""Data sets and trained models, from the store into memory."""

from functools import lru_cache
from pathlib import Path

import safetensors.torch

from heldout.errors import HeldoutError
from heldout.models.building import build_model
from heldout.models.outputs import Model
from heldout.store.layout import Store
from heldout.store.results import WEIGHTS, Result, read_file
from heldout.study.runs import RunSettings
from heldout.study.text import Text
from heldout.tasks.datasets import DataSet, ensure_dataset, read_examples, stored_dataset
from heldout.tasks.examples import SETS
from heldout.training.batches import Encoded
from heldout.training.prediction import Sets
from heldout.training.windows import Windows


def require_dataset(store: Store, data_id: str) -> DataSet:
    if dataset := stored_dataset(store, data_id):
        return dataset
    raise HeldoutError(f"{store.data(data_id)} is missing or damaged. Start the study again to remake it.")


@lru_cache(maxsize=12)  # a worker takes many runs on few data sets
def load_data(root: Path, data_id: str) -> tuple[DataSet, Sets]:
    store = Store(root)
    dataset = require_dataset(store, data_id)
    if isinstance(dataset.settings, Text):
        return dataset, {name: Windows(store.data(data_id), dataset, name) for name in SETS}
    return dataset, {name: Encoded(read_examples(store, dataset, name), dataset.vocabulary) for name in SETS}


def load_model(store: Store, result: Result, dataset: DataSet) -> Model:
    model = build_model(result.run, dataset)
    model.load_state_dict(safetensors.torch.load(read_file(store, result, WEIGHTS)))
    return model.eval()


def load_run(store: Store, result: Result, mirror: str | None) -> tuple[Model, RunSettings, DataSet]:
    run = result.run
    if not run.learner.has_model or result.outcome == "diverged":
        why = "diverged" if run.learner.has_model else f"is a {run.learner.kind}"
        raise HeldoutError(f"{result.work} {why}, so heldout has no model of it.")
    dataset = DataSet.read(store.dataset(result.data_id)) or ensure_dataset(store, run.data, mirror)
    return load_model(store, result, dataset), run, dataset
