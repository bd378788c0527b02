"""What to tell the user of a study's data, before any job."""

from heldout.data.datasets import DataSet, StoreSupply, inspect
from heldout.data.stored_doubts import doubt_notes, stored_doubt
from heldout.errors import HeldoutError
from heldout.store.layout import Store
from heldout.study.loading import Study
from heldout.tasks.base import Task
from heldout.tasks.own_data import Doubt


def notes_on(study: Study, store: Store, again: bool = False) -> list[str]:
    """With `again`, files are read even if their data set is stored. A doubt stops only a test with runs to train."""
    lines = study.notes()
    for name, test in study.data_sets():
        try:
            notes = _notes(test, store, again)
        except HeldoutError as error:
            runs = [run for run in study.runs if run.test == name]
            if not (isinstance(error, Doubt) and runs and all(store.result(run.id).exists() for run in runs)):
                raise study.document.error(("tests", name), str(error)) from None
            notes = [f"the data is in doubt. {error}"]
        lines += [str(study.document.error(("tests", name), f"note: {note}")) for note in notes]
    return list(dict.fromkeys(lines))


def _notes(test: Task, store: Store, again: bool) -> list[str]:
    if not test.is_read_first or not (dataset := DataSet.read(store.dataset(test.id))):
        return inspect(store, test)
    if not getattr(test, "as_is", False) and (doubt := stored_doubt(store, test, dataset)):
        raise doubt
    looked = test.look(StoreSupply(store, test, None)) if again else []
    return list(dict.fromkeys([*(looked or inspect(store, test)), *dataset.notes, *doubt_notes(store, test, dataset)]))
