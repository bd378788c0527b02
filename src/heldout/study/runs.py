"""A run, the measures made of it, and the ids that they are stored under."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from heldout.study.front_ends import Adjustments, AnyFrontEnd
from heldout.study.model import ModelSettings, TrainSettings
from heldout.study.schema import AnyData
from heldout.study.settings import Natural, Settings, digest


class RunSettings(Settings):
    """Everything that decides a run's result, and nothing else."""

    data: AnyData
    front_end: AnyFrontEnd
    model: ModelSettings
    train: TrainSettings
    seed: Natural

    def recipe(self) -> str:
        """The hash of all but the seed."""
        parts = {"front_end": self.front_end, "model": self.model, "train": self.train}
        hashed = {name: [getattr(self, name).revision, part.identity()] for name, part in parts.items()}
        return digest({"data": self.data.identity(), **hashed})

    def id(self, recipe: str | None = None) -> str:
        """Pass `recipe` to save hashing it again for every seed."""
        hashed = digest([recipe or self.recipe(), self.seed])
        return f"{self.data.kind}-{self.front_end.kind}-s{self.seed}-{hashed[:12]}"


class Measure(Settings):
    """A further scoring of a trained model."""

    revision: ClassVar[int] = 1

    refine: Adjustments | None = None

    @property
    def label(self) -> str:
        return f"refine {self.refine}"

    @cached_property
    def id(self) -> str:
        return f"refine{self.refine}-{digest([self.revision, self.identity()])[:8]}"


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

    def work_at(self, refine: int | None) -> str:
        """The work that scores this run at `refine` adjustments; as trained, that is the run itself."""
        as_trained = refine in (None, getattr(self.settings.front_end, "refine", None))
        return self.id if as_trained else work_id(self.id, Measure(refine=refine))
