"""A stored data set, ready to be batched."""

from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from pathlib import Path

from heldout.batches import labelled
from heldout.batches.packed import Encoded
from heldout.batches.windows import Windows
from heldout.data.datasets import DataSet, require_dataset
from heldout.store.layout import Store
from heldout.tasks.base import Task
from heldout.tasks.examples import SETS

Sets = Mapping[str, Encoded | Windows]


@lru_cache(maxsize=12)  # a worker takes many runs on few data sets
def load_data(root: Path, data_id: str) -> tuple[DataSet, Sets]:
    store = Store(root)
    dataset = require_dataset(store, data_id)
    task = Task.of(dataset.settings)
    load = (labelled if task.has_labels else import_module(task.batched_by)).load
    return dataset, {name: load(store, dataset, name) for name in SETS}
