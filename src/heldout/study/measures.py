"""Which measures a study asks for, the metrics that they and its tests give, and where each is found."""

from dataclasses import dataclass

from pydantic import Field

from heldout.settings.base import Items, Positive, Settings
from heldout.settings.kinds import AnyKind
from heldout.settings.named_files import AnySource, Surroundings
from heldout.specs.at import At
from heldout.specs.depths import Passes
from heldout.specs.design import Design
from heldout.specs.front_ends import Adjustments
from heldout.specs.measures import AS_TRAINED, Convergence, ExitBelow, Measure, Rescoring
from heldout.specs.metrics import CHECKED, Metric, declared
from heldout.tasks.base import Task
from heldout.tasks.zero_shot import Benchmark, BenchmarkName, ZeroShot


def task_metrics() -> dict[str, Metric]:
    """All that some kind of test gives."""
    found = {name: given for kind in Task.known().values() for name, given in kind.scores.items()}
    return declared(found) | {given.name: given for given in CHECKED}


def all_metrics() -> dict[str, Metric]:
    """All that a hypothesis may name."""
    found = {name: given for kind in Measure.known().values() for name, given in kind.scores.items()}
    return task_metrics() | declared(found)


def metric(name: str) -> Metric:
    """One that no kind declares, such as a standard error, is a plain number."""
    return all_metrics().get(name) or Metric(name, unit="")


def metrics_of(task: Task) -> list[Metric]:
    """Those that this test gives."""
    found = {given.name: given for given in CHECKED}
    found |= {name: given for name, given in declared(task.scores).items() if name not in found}
    return [given for given in found.values() if task.has_labels or not given.of_labels]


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
    zero_shot: dict[BenchmarkName, AnySource] = Field(default_factory=dict)
    """Benchmarks and their files, for runs on text, at every r."""
    others: tuple[AnyKind[Measure], ...] = ()
    """Measures of any other kind."""

    @property
    def most_passes(self) -> int:
        return max(self.passes, default=32)

    def benchmarks(self, around: Surroundings) -> dict[str, Benchmark]:
        return {
            task: Benchmark(kind="zero_shot", task=task, file=around.file(file, "measures", "zero_shot", task))
            for task, file in self.zero_shot.items()
        }

    def of(self, design: Design, benchmarks: dict[str, Benchmark]) -> tuple[Measure, ...]:
        trained, most = design.as_trained(), self.most_passes
        refine = sorted({*self.refine} - {trained["refine"]}) if trained["refine"] else []
        passes = sorted({*self.passes} - {trained["passes"]}) if trained["passes"] else []
        made: list[Measure] = [*(Rescoring(refine=n) for n in refine), *(Rescoring(passes=r) for r in passes)]
        made += [ZeroShot(zero_shot=benchmark, passes=r) for benchmark in benchmarks.values() for r in (None, *passes)]
        asked: list[Measure] = [ExitBelow(passes=most, exit_below=kl) for kl in sorted(set(self.adaptive_exit))]
        if self.convergence:
            asked.append(Convergence(convergence=max(most, design.depth.body_runs())))
        made += [measure for measure in (*asked, *self.others) if measure.applies(design)]
        return tuple({one.id: one for one in made}.values())


@dataclass(frozen=True)
class Reading:
    """Where one of a run's scores is found."""

    measure: Measure | None
    metric: str


def reading(design: Design, measures: tuple[Measure, ...], score: str, at: At) -> Reading | None:
    """None if that score is not made."""
    varied = design.varied(at)
    for measure in (AS_TRAINED, *measures):
        if name := measure.metric_at(score, varied, design):
            return Reading(None if measure is AS_TRAINED else measure, name)
    return None
