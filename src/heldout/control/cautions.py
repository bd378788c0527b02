"""Warnings about a study's arms, before any job."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from heldout.data.shapes import data_shape
from heldout.errors import some
from heldout.specs.cautions import run_warnings
from heldout.store.layout import Store
from heldout.study.loading import Study
from heldout.study.runs import Run


def cautions(study: Study, store: Store, runs: Iterable[Run], may_make: bool) -> list[str]:
    """One line for each test and cause."""
    shape_of = cache(lambda data: data_shape(store, data, may_make))
    arms: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    distinct = {(one.place, one.arm, one.recipe): one for one in study.possible(runs)}
    for run in distinct.values():
        shape = shape_of(study.tests[run.place]) if run.settings.leaves_positions_untrained(1, 10**6) else None
        for text in run_warnings(run.settings, run.settings.train, (shape.trained, shape.held_out) if shape else None):
            arms[run.test, text][run.arm] = None
    return [
        str(study.document.error(("tests", test), f"warning: for {some(names)}, {text}."))
        for (test, text), names in arms.items()
    ]
