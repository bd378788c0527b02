"""From stored predictions to scores. No torch, no GPU."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from tempfile import TemporaryDirectory
from typing import Any

from heldout.data.datasets import DataSet, StoredData, ensure_dataset, read_answers, stored_dataset
from heldout.errors import HeldoutError
from heldout.settings.base import digest
from heldout.specs.measures import Measure
from heldout.store.layout import Store
from heldout.store.results import Chosen, Evaluation, Result, read_predictions, read_result
from heldout.tasks import checking
from heldout.tasks.base import LABEL_SCORES, Task
from heldout.tasks.checking import SetScores
from heldout.tasks.examples import SCORED_SETS, validation_split


@dataclass(frozen=True)
class Score:
    """What a verdict needs to know of one run."""

    held_out: float | None
    familiar: float | None = None
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    diverged: bool = False
    collapsed: bool = False
    capped: bool = False
    checkpoint: str = "last"
    approximate: bool = False
    hardware: frozenset[str] = frozenset()
    sources: frozenset[str] = frozenset()
    effort: tuple[int, int, float] | None = None  # parameters, and the tokens and FLOPs of training
    leaked: bool = False

    @property
    def marks(self) -> list[str]:
        """What must be said wherever this score appears."""
        applying = {
            "capped": self.capped,
            "chosen on held-out": self.checkpoint == "best_held_out",
            "chosen on familiar": self.checkpoint == "best_familiar",
            "approximate data": self.approximate,
        }
        return [mark for mark, applies in applying.items() if applies]

    def value(self, metric: str) -> float | None:
        return {"held_out": self.held_out, "familiar": self.familiar}.get(metric, self.metrics.get(metric))


@dataclass(frozen=True)
class Evaluated:
    result: Result
    evaluation: Evaluation | None  # None if the run diverged or leaked
    checkpoint: str = "last"

    def at(self, checkpoint: str) -> "Evaluated":
        if checkpoint == self.checkpoint:
            return self
        if not self.result.run.learner.has_model:
            return Evaluated(self.result, self.evaluation, checkpoint)
        chosen = self.evaluation.chosen.get(checkpoint) if self.evaluation else None
        sets = {"familiar": chosen.familiar, "held_out": chosen.held_out} if chosen else dict.fromkeys(SCORED_SETS)
        return Evaluated(self.result, self.evaluation and self.evaluation.model_copy(update=sets), checkpoint)

    @property
    def held_out(self) -> SetScores | None:
        return self.evaluation.held_out if self.evaluation else None

    @cached_property
    def score(self) -> Score:
        """A diverged model answers nothing right, so its shares are 0. It is flagged, and never dropped."""
        result, found = self.result, self.evaluation
        sets = (found.familiar, found.held_out) if found else ()
        leaked = result.outcome == "leaked"
        unscored = (None, None) if leaked else (0.0, 0.0)
        familiar, held_out = (one.score if one else None for one in sets) if found else unscored
        task = Task.of(result.settings["data"])
        metrics = found.metrics if found else {} if leaked else {"acc": 0.0, "acc_norm": 0.0}
        for name, set_ in LABEL_SCORES.items() if task.has_labels and not leaked else ():
            if not found:
                metrics = metrics | {name: 0.0}
            elif (scored := getattr(found, set_)) and scored.labels:
                metrics = metrics | {name: scored.labels.right / scored.labels.total}
        return Score(
            held_out=held_out,
            familiar=familiar,
            metrics=metrics,
            diverged=found is None and not leaked,
            leaked=leaked,
            collapsed=bool(result.kit and result.kit.collapsed),
            capped=any(one and one.total < one.full_size for one in sets),
            hardware=frozenset(attempt.hardware for attempt in result.provenance),
            sources=frozenset(attempt.source for attempt in result.provenance),
            checkpoint=self.checkpoint,
            approximate=task.is_approximate,
            effort=(result.parameters, result.tokens, result.flops) if result.parameters else None,
        )


def marks_of(scores: Iterable[Score]) -> str:
    """To follow a number or a title."""
    return "".join(f" [{mark}]" for mark in dict.fromkeys(mark for score in scores for mark in score.marks))


class Evaluator:
    def __init__(self, store: Store, mirror: str | None = None, *, afresh: bool = False) -> None:
        """With `afresh`, stored evaluations are not used, and nothing is written."""
        self.store, self.mirror, self.afresh = store, mirror, afresh
        self.problems: dict[str, str] = {}  # finished work that cannot be scored, and why
        self._known: dict[str, Evaluated | None] = {}
        self._unavailable: dict[str, HeldoutError] = {}  # so that a download is not tried for every run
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
        if result.outcome != "finished":
            return None
        basis, path = (digest([checking.REVISION, result.files, result.data]), self.store.evaluation(result.work))
        stored = None if self.afresh else Evaluation.read(path)
        if stored and stored.basis == basis:
            return stored
        if result.data_id in self._unavailable:
            raise self._unavailable[result.data_id]
        try:
            settings = (result.measure and Measure.of(result.measure).data) or result.run.data
            dataset, answers = self._answers(result.data_id, settings)
        except HeldoutError as error:
            self._unavailable[result.data_id] = error
            raise
        if dataset.checksums != result.data:
            raise HeldoutError(
                f"{self.store.data(dataset.id)} is not the data that this run saw. Restore it from a copy, "
                "or train the run again with `heldout rerun`."
            )
        given = read_predictions(self.store, result)
        checked = _checked(dataset, answers, given)
        evaluation = Evaluation(basis=basis, **checked, chosen=_chosen(result, dataset, answers, given))
        if not self.afresh:
            with suppress(OSError):  # only a cache: a read-only copy of the results can still be judged
                evaluation.write(path)
        return evaluation

    def answers_of(self, settings: StoredData) -> Any:
        return self._answers(settings.id, settings)[1]

    def _load_answers(self, data_id: str, settings: StoredData) -> tuple[DataSet, Any]:
        if not settings.keeps_answers and (dataset := DataSet.read(self.store.dataset(data_id))):
            return dataset, None
        with TemporaryDirectory() as scratch:
            store, mirror = self.store, self.mirror
            if not (dataset := stored_dataset(store, data_id)):
                if self.afresh:  # the evidence stays as it is
                    store, mirror = Store(scratch), mirror or str(store.downloads)
                dataset = ensure_dataset(store, settings, mirror)
            return dataset, read_answers(store, dataset)


def _chosen(result: Result, dataset: DataSet, answers: Any, given: dict[str, Any]) -> dict[str, Chosen]:
    """The held-out examples that chose a checkpoint are left out of its score."""
    chosen = {}
    for choice, made in given.get("chosen", {}).items():
        examples, rows = answers["held_out"], list(range(len(answers["held_out"])))
        if choice == "best_held_out":
            share = result.settings["train"]["validation_share"]
            _, rows = validation_split(len(rows), share, dataset.settings.data_seed)
        held_out = checking.check(dataset, "held_out", examples.pick(rows), [made["held_out"][row] for row in rows])
        chosen[choice] = Chosen(
            step=made["step"],
            familiar=checking.check(dataset, "familiar", answers["familiar"], made["familiar"]),
            held_out=held_out.model_copy(update={"full_size": held_out.full_size - len(examples) + len(rows)}),
        )
    return chosen


def _checked(dataset: DataSet, answers: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The fields of an Evaluation. A measure may have worked out its metrics itself."""
    found = dataset.settings.checked(dataset, answers, given) if set(given) - {"metrics"} else {}
    return found | {"metrics": given.get("metrics", {}) | found.get("metrics", {})}
