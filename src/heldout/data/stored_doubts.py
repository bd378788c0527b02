"""Doubts about a data set that was stored before its files were questioned."""

from contextlib import suppress
from pathlib import Path

from heldout.data.datasets import DataSet, StoreSupply
from heldout.errors import HeldoutError
from heldout.settings.named_files import cached
from heldout.store.files import sha256
from heldout.store.layout import Store
from heldout.tasks.base import Task
from heldout.tasks.own_data import Doubt, OwnData

_READ_OTHERWISE = (
    "The stored examples take the columns of each file in their order, but the files name them in different orders. "
    "To train again with columns matched by name, add `columns: {input: NAME, target: NAME}`."
)


def stored_doubt(store: Store, test: Task, dataset: DataSet) -> Doubt | None:
    """What would stop the files from being read into this data set now. None also if they are not at hand."""
    stored = dataset.settings.as_recorded()
    if not (isinstance(test, OwnData) and isinstance(stored, OwnData) and stored.as_is):
        return None
    strict = test.model_copy(update={"as_is": False})

    def cause() -> str | None:
        supply, checksums = StoreSupply(store, test, None), {}

        def save(name: str, content: bytes) -> Path:
            checksums[name] = sha256(content)
            return Path(name)

        try:
            if test.window:  # a corpus may take hours to read whole
                strict.look(supply)
                return None
            strict.write(supply, save)
        except Doubt as doubt:
            return doubt.cause
        return None if checksums == dataset.checksums else _READ_OTHERWISE

    with suppress(HeldoutError, OSError):
        if found := cached(["doubt", strict.model_dump(mode="json"), dataset.checksums], cause):
            return Doubt(found)
    return None


def doubt_notes(store: Store, test: Task, dataset: DataSet) -> list[str]:
    """For a report. A data set that was stored in spite of its doubts has them among its own notes."""
    if "as_is" in dataset.settings.model_fields_set or not (doubt := stored_doubt(store, test, dataset)):
        return []
    return [f"the data is in doubt. {doubt.cause if getattr(test, 'as_is', False) else doubt}"]
