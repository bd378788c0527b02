"""Further scorings of a trained model, which retrain nothing."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from heldout.errors import suggest
from heldout.study.depths import Passes
from heldout.study.design import Design
from heldout.study.front_ends import Adjustments
from heldout.study.settings import Items, Mistake, Positive, Settings, digest
from heldout.study.sources import AnySource, Surroundings
from heldout.study.text import TASK_METRICS, Benchmark, Task

SHARES = ("held_out", "familiar")
TEXT_METRICS = ("perplexity", "loss")
STEP_METRICS = ("direction_step", "relative_step", "raw_step", "kl", "top_change", "drift")
SCORES = (*SHARES, *TEXT_METRICS, *STEP_METRICS, *(f"{t}.{m}" for t, names in TASK_METRICS.items() for m in names))


def is_lower_better(score: str) -> bool:
    return score.rpartition(".")[2] in (*TEXT_METRICS, *STEP_METRICS)


def known_score(score: str) -> str:
    if score not in SCORES:
        raise Mistake(f"'{score[:40]}' is not a score. {suggest(score, SCORES)}")
    return score


class Measure(Settings):
    revision: ClassVar[int] = 1

    refine: Adjustments | None = None
    passes: Passes | None = None
    exit_below: Positive | None = None  # with `passes` as the most
    convergence: Passes | None = None
    zero_shot: Benchmark | None = None

    @cached_property
    def label(self) -> str:
        given = ((key, value) for key, value in self if key in Measure.model_fields and value is not None)
        return ", ".join(value.task if isinstance(value, Benchmark) else f"{key} {value:g}" for key, value in given)

    @cached_property
    def id(self) -> str:
        data = self.zero_shot.id if self.zero_shot else None
        name = re.sub(r"\W+", "", self.label.replace(", ", "_"))
        return f"{name}-{digest([self.revision, self.identity(), data])[:8]}"


class Measures(Settings):
    """Each applies to the runs that it can: the first to refined arms, the next three to looped ones."""

    refine: Items[Adjustments] = ()
    """Also score at these numbers of adjustments."""
    passes: Items[Passes] = ()
    """Also score at these values of r."""
    adaptive_exit: Items[Positive] = ()
    """Also score with each token stopping once the KL between passes is under each of these."""
    convergence: bool = False
    """Follow the state from pass to pass, beside an untrained control."""
    zero_shot: dict[Task, AnySource] = Field(default_factory=dict)
    """Benchmarks and their files, for runs on text, at every r."""

    @property
    def most_passes(self) -> int:
        return max(self.passes, default=32)

    def benchmarks(self, around: Surroundings) -> dict[str, Benchmark]:
        return {
            task: Benchmark(kind="zero_shot", task=task, file=around.file(file, "measures", "zero_shot", task))
            for task, file in self.zero_shot.items()
        }

    def of(self, design: Design, benchmarks: dict[str, Benchmark]) -> tuple[Measure, ...]:
        refine = getattr(design.front_end, "refine", 0)
        passes: list[int | None] = [*sorted(set(self.passes) - {design.passes})] if design.passes else []
        measures = [Measure(refine=other) for other in sorted(set(self.refine) - {refine}) if refine]
        measures += [Measure(passes=other) for other in passes]
        measures += [Measure(zero_shot=one, passes=other) for one in benchmarks.values() for other in (None, *passes)]
        if design.passes:
            measures += [Measure(passes=self.most_passes, exit_below=kl) for kl in sorted(set(self.adaptive_exit))]
            measures += [Measure(convergence=max(self.most_passes, design.passes))] * self.convergence
        return tuple(measures)


@dataclass(frozen=True)
class Reading:
    """Where one of a run's scores is found."""

    measure: Measure | None
    metric: str


def reading(design: Design, measures: tuple[Measure, ...], score: str, **at: Any) -> Reading | None:
    """`at` may give `refine` and `passes`. None if that score is not made."""
    refine, passes = (None if at.get(key) == value else at.get(key) for key, value in design.as_trained().items())
    if score in STEP_METRICS:
        passes = passes or design.passes
        followed = (one for one in measures if one.convergence and passes <= one.convergence and refine is None)
        return next((Reading(one, f"{score}@{passes}") for one in followed), None)
    task, _, metric = score.rpartition(".")
    if (task, refine, passes) == ("", None, None):
        return Reading(None, metric)
    for one in measures:
        made = one.refine, one.passes, one.zero_shot.task if one.zero_shot else "", one.exit_below
        if made == (refine, passes, task, None):
            return Reading(one, metric)
    return None
