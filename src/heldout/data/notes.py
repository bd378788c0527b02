"""What to tell the user of a test's data, whether or not it is stored."""

from contextlib import suppress
from pathlib import Path

from heldout.data.datasets import DataSet, StoreSupply, stored_dataset
from heldout.errors import HeldoutError
from heldout.settings.named_files import cached
from heldout.store.files import sha256
from heldout.store.layout import Store
from heldout.tasks.base import Doubt, OwnData, Task

_READ_OTHERWISE = (
    "The stored examples take the columns of each file in their order, but the files name them in different orders. "
    "To train again with columns matched by name, add `columns: {input: NAME, target: NAME}`."
)


def data_notes(store: Store, test: Task, again: bool) -> list[str]:
    """Reads the user's files, so that a bad row stops everything before any job; with `again`, even if stored."""
    if not test.is_read_first:
        return []
    dataset = DataSet.read(store.dataset(test.id))
    if dataset and isinstance(test, OwnData) and not test.as_is and (cause := _stored_doubt(store, test, dataset)):
        raise Doubt(cause)
    must_look = again or not stored_dataset(store, test.id)
    return [*(test.look(StoreSupply(store, test, None)) if must_look else ()), *stored_notes(store, test)]


def stored_notes(store: Store, test: Task) -> list[str]:
    """For a report. A record without `as_is` does not list its doubts, so the files are asked."""
    if not (dataset := DataSet.read(store.dataset(test.id))):
        return []
    is_unasked = "as_is" not in dataset.settings.model_fields_set
    if isinstance(test, OwnData) and is_unasked and (cause := _stored_doubt(store, test, dataset)):
        return [*dataset.notes, f"the data is in doubt. {cause if test.as_is else Doubt(cause)}"]
    return dataset.notes


def _stored_doubt(store: Store, test: OwnData, dataset: DataSet) -> str | None:
    """`as_is` is no part of an id, so a data set may be stored that the files would not give without it."""
    if dataset.settings.model_dump(include={"as_is"}, exclude_unset=True) == {"as_is": False}:
        return None
    strict, checksums = test.model_copy(update={"as_is": False}), {}

    def save(name: str, content: bytes) -> Path:
        checksums[name] = sha256(content)
        return Path(name)

    def cause() -> str | None:
        try:
            if test.window:  # a corpus may take hours to read whole
                strict.look(StoreSupply(store, test, None))
                return None
            strict.write(StoreSupply(store, test, None), save)
        except Doubt as doubt:
            return doubt.cause
        return None if checksums == dataset.checksums else _READ_OTHERWISE

    with suppress(HeldoutError, OSError):  # the files may not be at hand
        found: str | None = cached(["doubt", strict.model_dump(mode="json"), dataset.checksums], cause)
        return found
    return None
