"""Data sets and trained models, from the store into memory."""

from functools import lru_cache
from importlib import import_module
from pathlib import Path

import safetensors.torch

from heldout.errors import HeldoutError
from heldout.models.building import build_model
from heldout.models.outputs import Model
from heldout.store.layout import Store
from heldout.store.results import WEIGHTS, Result, read_file
from heldout.study.runs import RunSettings
from heldout.tasks.base import Task
from heldout.tasks.datasets import DataSet, ensure_dataset, require_dataset
from heldout.tasks.examples import SETS
from heldout.training.prediction import Sets


@lru_cache(maxsize=12)  # a worker takes many runs on few data sets
def load_data(root: Path, data_id: str) -> tuple[DataSet, Sets]:
    store = Store(root)
    dataset = require_dataset(store, data_id)
    load = import_module(Task.of(dataset.settings).batched_by).load
    return dataset, {name: load(store, dataset, name) for name in SETS}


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
