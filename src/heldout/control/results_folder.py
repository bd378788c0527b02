"""Reporting from a results folder that is read-only."""

import os
from pathlib import Path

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
