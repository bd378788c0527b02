"""Which edition of the defaults a study is on record with."""

from functools import partial
from pathlib import Path

from heldout.errors import HeldoutError
from heldout.store.files import Record, names_in
from heldout.store.layout import Store
from heldout.study.defaults import latest_edition
from heldout.study.loading import Study, load_study


class Edition(Record):
    """It is written anew by every command that runs the study, so a purge by age takes it last."""

    number: int


def open_study(store: Store, name_or_file: str | Path) -> Study:
    """The study as it is meant in this results folder."""
    return load_study(name_or_file, partial(recorded_edition, store))


def recorded_edition(store: Store, study: str) -> int:
    path = store.edition(study)
    if not path.exists():
        return 0 if names_in(store.registrations(study)) else latest_edition()
    if (edition := Edition.read(path)) is None:
        raise HeldoutError(f"{path} is damaged or was edited, so the study's defaults are unknown. Restore it.")
    if edition.number > latest_edition():
        raise HeldoutError(f"{study} is on record with the defaults of a newer heldout. Upgrade heldout.")
    return edition.number


def record_edition(store: Store, study: Study) -> None:
    """Call it before the study is registered."""
    Edition(number=study.edition).write(store.edition(study.name))
