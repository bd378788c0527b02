"""What a verdict knows besides the scores: each test's chance level, and scores that a rerun replaced."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from statistics import fmean
from typing import Any

from heldout.analysis.evaluation import Evaluator
from heldout.errors import HeldoutError
from heldout.store.choices import read_choice
from heldout.store.files import names_in
from heldout.store.results import Result
from heldout.study.axes import Point
from heldout.study.comparisons import Cell
from heldout.study.decisions.tuning import Tuning
from heldout.study.loading import Study
from heldout.study.metrics import metric
from heldout.tasks.base import Task
from heldout.tasks.zero_shot import TASK_CHANCES


class Background:
    """By itself it knows only what settings tell, as for a table of scores from elsewhere."""

    def __init__(
        self, study: Study | None = None, evaluator: Evaluator | None = None, choices: Mapping[str, int] | None = None
    ) -> None:
        self.study, self.choices = study, choices or {}
        self.tests, self.evaluator = study.tests if study else {}, evaluator
        self.chance = cache(self._chance)
        self.draws: dict[str, dict[str, Task]] = defaultdict(dict)  # of each test that has one for each seed
        for run in (run for run in (study.runs if study else ()) if run.has_own_draw and not run.is_trial):
            self.draws[run.place][run.data_id] = run.settings.data

    def _chance(self, test: str, score: str) -> float | None:
        """None if it has none. A share that is not known is taken as 0."""
        if (measured := metric(score)).compute:
            return measured.chance
        if (task := self.tests.get(test)) and task.gives(score):
            with suppress(HeldoutError):
                draws = self.draws.get(test, {}).values() or [task]
                return fmean(one.chance(score, partial(self._answers, one)) for one in draws)
        return None if measured.lower_is_better else TASK_CHANCES.get(score.partition(".")[0], 0.0)

    def _answers(self, task: Task) -> Any:
        if self.evaluator is None:
            raise HeldoutError("Its data is not at hand.")
        return self.evaluator.answers_of(task)

    def learned_above(self, test: str) -> float:
        return self.tests.get(test, Task).learned_above

    def tuned(self, cell: Cell) -> tuple[Point, list[str]]:
        """The values chosen for its run, and the keys on which they lie at the edge of their grid."""
        if not (self.study and self.evaluator and cell.tuning in self.choices):
            return (), []
        tuning = self.study.tunings.get(cell.tuning)
        if tuning is None and (choice := read_choice(self.evaluator.store, self.study.name, cell.tuning)):
            tuning = Tuning.of(choice.decision)  # of a hypothesis as first registered
        index = self.choices[cell.tuning]
        return (tuning.candidates[index].values, tuning.edges(index)) if tuning else ((), [])

    def earlier(self, cell: Cell) -> list[float | None]:
        """One for each time that its run was set aside; None if that left no score."""
        if (evaluator := self.evaluator) is None:
            return []
        store, scores = evaluator.store, list[float | None]()
        times = max((int(name) for name in names_in(store.set_aside(cell.run_id)) if name.isdigit()), default=0)
        for number in range(1, times + 1):
            work = cell.work.replace(cell.run_id, f"{cell.run_id}/set-aside/{number}", 1)
            result = Result.read(store.result(work))
            score = result and evaluator.of(work, result.model_copy(update={"work": work}), cell.checkpoint)
            scores.append(score.value(cell.metric) if score else None)
        return scores
