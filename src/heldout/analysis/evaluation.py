"""From stored predictions to scores. No torch, no GPU."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from tempfile import TemporaryDirectory

from heldout.errors import HeldoutError
from heldout.store.layout import Store
from heldout.store.results import Evaluation, Result, read_predictions, read_result
from heldout.study.runs import RunSettings
from heldout.study.schema import AnyData
from heldout.study.settings import digest
from heldout.tasks import checking
from heldout.tasks.datasets import DataSet, ensure_dataset, read_examples, stored_dataset
from heldout.tasks.examples import SCORED_SETS, Examples


@dataclass(frozen=True)
class Score:
    """What a verdict needs to know of one run. A table from elsewhere has only the first two."""

    held_out: float | None
    familiar: float | None = None
    diverged: bool = False
    collapsed: bool = False
    capped: bool = False
    hardware: frozenset[str] = frozenset()
    sources: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Evaluated:
    result: Result
    evaluation: Evaluation | None  # None if the run diverged

    @property
    def score(self) -> Score:
        """A diverged model answers nothing right, so it scores 0. It is flagged, and never dropped."""
        result, sets = self.result, self.evaluation
        return Score(
            held_out=sets.held_out.score if sets else 0.0,
            familiar=sets.familiar.score if sets else 0.0,
            diverged=sets is None,
            collapsed=bool(result.kit and result.kit.collapsed),
            capped=bool(sets and any(one.total < one.full_size for one in (sets.familiar, sets.held_out))),
            hardware=frozenset(attempt.hardware for attempt in result.provenance),
            sources=frozenset(attempt.source for attempt in result.provenance),
        )


class Evaluator:
    def __init__(self, store: Store, mirror: str | None = None, *, afresh: bool = False) -> None:
        """With `afresh`, stored evaluations are not used, and nothing is written."""
        self.store, self.mirror, self.afresh = store, mirror, afresh
        self.problems: dict[str, str] = {}  # finished work that cannot be scored, and why
        self._known: dict[str, Evaluated | None] = {}
        self._answers = lru_cache(maxsize=16)(self._load_answers)

    def of(self, work: str, result: Result | None = None) -> Evaluated | None:
        """None if the work has not finished. Pass its result, if at hand, to save reading it again."""
        if work not in self._known:
            if not (result := result or read_result(self.store, work)):
                return None
            try:
                self._known[work] = Evaluated(result, self._evaluation(result))
            except HeldoutError as error:
                self._known[work], self.problems[work] = None, str(error)
        return self._known[work]

    def _evaluation(self, result: Result) -> Evaluation | None:
        if result.outcome == "diverged":
            return None
        basis, path = (digest([checking.REVISION, result.files, result.data]), self.store.evaluation(result.work))
        stored = None if self.afresh else Evaluation.read(path)
        if stored and stored.basis == basis:
            return stored
        dataset, examples = self._answers(result.data_id, RunSettings(**result.settings).data)
        if dataset.checksums != result.data:
            raise HeldoutError(
                f"{self.store.data(dataset.id)} is not the data that this run saw. Restore it from a copy, "
                "or train the run again with `heldout rerun`."
            )
        answers = read_predictions(self.store, result)
        sets = {name: checking.check(dataset, name, examples[name], answers[name]) for name in SCORED_SETS}
        evaluation = Evaluation(basis=basis, **sets)
        if not self.afresh:
            with suppress(OSError):  # only a cache: a read-only copy of the results can still be judged
                evaluation.write(path)
        return evaluation

    def _load_answers(self, data_id: str, settings: AnyData) -> tuple[DataSet, dict[str, Examples]]:
        with TemporaryDirectory() as scratch:
            store, mirror = self.store, self.mirror
            if not (dataset := stored_dataset(store, data_id)):
                if self.afresh:  # the evidence stays as it is
                    store, mirror = Store(scratch), mirror or str(store.downloads)
                dataset = ensure_dataset(store, settings, mirror)
            return dataset, {name: read_examples(store, dataset, name) for name in SCORED_SETS}
