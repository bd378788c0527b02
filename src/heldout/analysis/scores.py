"""The rows of the table of scores, as plain objects. Verdicts and `heldout status` read them without pandas."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from heldout.store.results import Ended, Evaluation, Result
from heldout.tasks.checking import SetScores

if TYPE_CHECKING:
    from heldout.analysis.evaluation import Score as OldScore


@dataclass(frozen=True)
class Score:
    """The values of one piece of work at one checkpoint, by metric."""

    values: Mapping[str, float]
    state: Ended = "finished"
    marks: tuple[str, ...] = ()  # what must be said wherever it appears
    flags: tuple[str, ...] = ()  # what a table from elsewhere says went wrong in the model's parts

    def value(self, metric: str) -> float | None:
        return self.values.get(metric)

    @property
    def diverged(self) -> bool:
        return self.state == "diverged"

    @property
    def leaked(self) -> bool:
        return self.state == "leaked"


@dataclass(frozen=True, kw_only=True)
class Stored(Score):
    """A score from the store, with the record that it comes from."""

    result: Result
    sets: Mapping[str, SetScores]
    record: Evaluation | None = None
    chosen_steps: Mapping[str, int] = field(default_factory=dict)  # of each checkpoint other than the last

    @cached_property
    def part_flags(self) -> list[str]:
        """What its statistics show to have gone wrong. Reading a run's settings is slow, and only verdicts ask."""
        return self.result.run.flags(self.result.statistics) if self.result.statistics else []

    @property
    def score(self) -> "OldScore":
        from heldout.analysis.evaluation import Score as OldScore

        result, capped = self.result, "capped" in self.marks
        effort = (result.parameters, result.tokens, result.flops) if result.parameters else None
        shares = self.value("held_out"), self.value("familiar")
        made = OldScore(*shares, dict(self.values), self.diverged, capped, effort=effort, leaked=self.leaked)
        vars(made).update(marks=list(self.marks), flags=self.flags)
        return made

    @property
    def held_out(self) -> SetScores | None:
        return self.sets.get("held_out")

    @property
    def evaluation(self) -> Any:
        return self.record


def marks_for(*, capped: bool = False, checkpoint: str = "last", approximate: bool = False) -> tuple[str, ...]:
    applying = {
        "capped": capped,
        "chosen on held-out": checkpoint == "best_held_out",
        "chosen on familiar": checkpoint == "best_familiar",
        "approximate data": approximate,
    }
    return tuple(mark for mark, applies in applying.items() if applies)


def marks_text(marks: Iterable[Iterable[str]]) -> str:
    """The marks of several scores, to follow a number or a title."""
    return "".join(f" [{mark}]" for mark in dict.fromkeys(mark for of_score in marks for mark in of_score))


def marks_of(scores: Iterable[Score]) -> str:
    return marks_text(score.marks for score in scores)
