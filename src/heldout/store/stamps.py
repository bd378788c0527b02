"""A dry run's short cut: work that was found finished still is, while its files' sizes and times are the same.

Nothing that trains or scores relies on this. It reads and hashes every result.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

from heldout.store.files import Record
from heldout.store.layout import Store
from heldout.store.results import PREDICTIONS, Ended, Result
from heldout.study.runs import run_id_of


class Stamps(Record):
    works: dict[str, tuple[Ended, int, str]]  # outcome, attempt, stamp


def _stamp(runs: str, work: str, attempt: int) -> str:
    """On strings, since building `Path`s would take longer than the rest."""
    stamp = ""
    for name in ("result.json", f"attempts/{attempt}/{PREDICTIONS}"):
        with suppress(OSError):
            stat = os.stat(f"{runs}/{work}/{name}")  # noqa: PTH116
            stamp += f"{stat.st_size} {stat.st_ctime_ns} "
    return stamp


def save_stamps(store: Store, study: str, results: Mapping[str, Result]) -> None:
    runs = str(store.runs)
    works = {work: (one.outcome, one.attempt, _stamp(runs, work, one.attempt)) for work, one in results.items()}
    Stamps(works={work: entry for work, entry in works.items() if entry[2]}).write(store.stamps(study))


def unchanged(store: Store, study: str) -> dict[str, Ended]:
    """A measure counts only with the run that it measured."""
    stamps, runs = Stamps.read(store.stamps(study)), str(store.runs)
    listed = stamps.works.items() if stamps else ()
    same = {work: outcome for work, (outcome, attempt, stamp) in listed if stamp == _stamp(runs, work, attempt)}
    return {work: outcome for work, outcome in same.items() if run_id_of(work) in same}
