"""Results folders that cannot be used in the usual way: a read-only one, and one that is moved while in use."""

import os
from collections.abc import Callable
from pathlib import Path

from heldout.control.launch import Launch
from heldout.errors import HeldoutError
from heldout.store.layout import Store

_REPORTS = "heldout-reports"


class _ReadOnlyStore(Store):
    is_read_only = True

    def __init__(self, root: Path, elsewhere: Path) -> None:
        super().__init__(root)
        self.elsewhere = elsewhere.absolute()

    def derived(self, study: str) -> Path:
        return self.elsewhere / study


def for_reporting(store: Store, study: str, elsewhere: Path | None = None) -> Store:
    """The store itself or, if this user may not write there, one whose tables and pages go `elsewhere`.

    By default that is a folder in the working folder, or else in the home folder.
    """
    written = (store.root, store.ledger(study).parent, store.derived(study), store.report(study).parent)
    if all(os.access(folder, os.W_OK) for folder in written if folder.exists()):
        return store
    return _ReadOnlyStore(store.root, elsewhere or (Path() if os.access(".", os.W_OK) else Path.home()) / _REPORTS)


def is_moved(launch: Launch) -> bool:
    return any(not lease.folder.exists() for lease in launch.leases)


def require_in_place(launch: Launch) -> None:
    if is_moved(launch):
        raise HeldoutError(
            f"{launch.store.root} was moved or removed while in use, so its runs have stopped. Move it back, or name "
            "its new place with results=DIR, and type the command again. Runs go on from their checkpoints."
        )


def failing_if_moved(schedule: Callable[[], bool], launch: Launch) -> Callable[[], bool]:
    """Snakemake's scheduler raises at a link to a log that has gone, and then calls no hook. Have it fail instead."""

    def guarded() -> bool:
        try:
            return schedule()
        except Exception:
            if is_moved(launch):
                return False
            raise

    return guarded
