"""A run, the measures made of it, and the ids that they are stored under."""

from dataclasses import dataclass

from heldout.study.design import Design
from heldout.study.measures import Measure, reading
from heldout.study.model import TrainSettings
from heldout.study.schema import AnyData
from heldout.study.settings import digest


class RunSettings(Design):
    """Everything that decides a run's result, and nothing else."""

    data: AnyData
    train: TrainSettings

    def recipe(self) -> str:
        """The hash of all but the seed."""
        parts = {"front_end": self.front_end, "depth": self.depth, "model": self.model, "train": self.train}
        hashed = {name: [getattr(self, name).revision, part.identity()] for name, part in parts.items()}
        return digest({"data": self.data.identity(), **hashed})

    def id(self, recipe: str | None = None) -> str:
        """Pass `recipe` to save hashing it again for every seed."""
        hashed = digest([recipe or self.recipe(), self.seed])
        depth = "" if self.depth.kind == "standard" else f"-{self.depth.kind}"
        return f"{self.data.kind}-{self.front_end.kind}{depth}-s{self.seed}-{hashed[:12]}"


def work_id(run_id: str, measure: Measure | None = None) -> str:
    """Names one piece of work: the training of a run, or a measure of it."""
    return f"{run_id}/measures/{measure.id}" if measure else run_id


@dataclass(frozen=True)
class Run:
    """A run in its place in a study. Several places may share one id."""

    round: str
    test: str
    arm: str
    seed: int
    id: str
    data_id: str
    settings: RunSettings
    measures: tuple[Measure, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.round} / {self.test} / {self.arm} / seed {self.seed}"

    def locate(self, score: str = "held_out", **at: int | None) -> tuple[str, str] | None:
        """The work and the metric that give a score at some `refine` or `passes`; None if none does."""
        found = reading(self.settings, self.measures, score, **at)
        return (work_id(self.id, found.measure), found.metric) if found else None

    @property
    def data_ids(self) -> set[str]:
        return {self.data_id, *(measure.zero_shot.id for measure in self.measures if measure.zero_shot)}
