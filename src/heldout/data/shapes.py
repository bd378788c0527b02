"""The vocabulary and lengths of a test's real examples, where they can be had before any job."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from heldout.data.datasets import generate, read_examples, stored_dataset
from heldout.errors import HeldoutError
from heldout.settings.named_files import cached
from heldout.store.layout import Store
from heldout.tasks.base import Task
from heldout.tasks.examples import SETS, Examples

_MOST_MADE = 50_000  # examples that take about a second


@dataclass(frozen=True)
class DataShape:
    vocabulary: int
    longest: int
    trained: int  # tokens in the longest example of train
    held_out: int
    tokens: float  # in an average example of train
    answers: float


class _NotAtHand(Exception):
    """Passes the cache by, since the data may be there the next time."""


def data_shape(store: Store, test: Task, may_make: bool) -> DataShape | None:
    """It downloads nothing, and writes nothing in the store. Without `may_make` it is quick enough for a dry run."""
    if window := test.window:
        return DataShape(test.size().vocabulary, window, window, window, window, window)

    def measured() -> dict[str, Any]:
        is_small = test.size().train <= _MOST_MADE
        if (may_make or is_small) and (dataset := stored_dataset(store, test.id)):
            sets = {name: read_examples(store, dataset, name) for name in SETS}
            return _shape(test, dataset.vocabulary_size, dataset.longest, sets)
        is_here = all((store.downloads / file.name).exists() for file in test.remote_files().values())
        is_cheap = may_make and is_small and not test.is_own_code()
        if test.hub_files() or not (is_here and (is_cheap or test.is_read_first)):
            raise _NotAtHand
        full = generate(store, test, None)
        words = {word for one in full.values() for text in (*one.inputs, *one.targets) for word in text.split(" ")}
        longest = max(length for one in full.values() for length in _lengths(test, one))
        return _shape(test, len(words) + 2, longest, test.capped(full))

    with suppress(_NotAtHand, HeldoutError):  # whatever makes the data set reports the second
        return DataShape(**(cached(["data shape", test.id], measured) if test.is_built_in() else measured()))
    return None


def _lengths(test: Task, examples: Examples) -> list[int]:
    return [test.lengths(given, target)[0] for given, target, _ in examples.rows()]


def _shape(test: Task, vocabulary: int, longest: int, sets: dict[str, Examples]) -> dict[str, Any]:
    train, held_out = _lengths(test, sets["train"]), _lengths(test, sets["held_out"])
    answers = sum(test.lengths(given, target)[1] for given, target, _ in sets["train"].rows())
    means = sum(train) / len(train), answers / len(train)
    return asdict(DataShape(vocabulary, longest, max(train), max(held_out, default=0), *means))
