"""Data sets and trained models, from the store into memory."""

from functools import lru_cache
from pathlib import Path

import safetensors.torch

from heldout.errors import HeldoutError
from heldout.models.transformer import Transformer
from heldout.store.layout import Store
from heldout.store.results import WEIGHTS, Result, read_file
from heldout.study.runs import RunSettings
from heldout.study.text import Text
from heldout.tasks.datasets import DataSet, read_examples, stored_dataset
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


def load_model(store: Store, result: Result, dataset: DataSet) -> Transformer:
    model = Transformer(RunSettings(**result.settings), dataset.tokens, dataset.longest)
    model.load_state_dict(safetensors.torch.load(read_file(store, result, WEIGHTS)))
    return model.eval()
