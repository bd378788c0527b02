"""The study file."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from heldout.settings.base import Count, Items, Label, Mistake, NonNegative, Positive, Seed, Settings, Several, Whole
from heldout.specs.design import Slots
from heldout.specs.model import Checkpoint, ModelSettings, Overrides, TrainSettings
from heldout.study.axes import Axes
from heldout.study.hypotheses import Hypothesis
from heldout.study.measures import Measures
from heldout.tasks.base import AnyData

_STORE_FOLDERS = ("data", "runs", "records", "format.json")


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w .-]{0,58}\w)?", name):
        raise Mistake("becomes a folder's name. Use up to 60 letters and digits, with - _ . or spaces inside.")
    if name.casefold() in _STORE_FOLDERS:
        raise Mistake(f"the results folder keeps '{name}' for itself. Choose another name.")
    return name


def given_keys(layer: "Overrides | StudySettings") -> dict[str, Any]:
    """What it sets under `model` and `train`, by dotted key."""
    parts = ((name, part) for name, part in (("model", layer.model), ("train", layer.train)) if part)
    return {f"{name}.{key}": getattr(part, key) for name, part in parts for key in sorted(part.model_fields_set)}


class Match(Settings):
    """Give an arm as many parameters as another, on each test and line of runs."""

    arm: Label
    by: Label
    """The whole-number setting to adjust, such as model.hidden, front_end.parts or mixer.settings.hidden."""


class Arm(Overrides, Slots):
    match: Match | None = None
    checkpoint: Checkpoint | None = None
    """Overrides the study's. For a command, it states how the command chooses, so that its scores are marked."""

    def given(self) -> dict[str, Any]:
        """All that it sets itself: dotted keys, and whole parts."""
        return given_keys(self) | {
            key: getattr(self, key) for key in sorted(self.model_fields_set - {"model", "train"})
        }

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        learner = self.learner
        for whole in (slot for slot, part in self.filled().items() if part is learner):
            for key in (key for key in self.filled() if key != whole and key in self.model_fields_set):
                raise Mistake(f"has no effect beside '{whole}'. Remove one of them.", key)
            for key, used in (("model", learner.model_keys), ("train", learner.train_keys)):
                if (given := getattr(self, key)) and (idle := given.model_fields_set.difference(used)):
                    raise Mistake(f"has no effect on {learner.called}. Remove it.", key, min(idle))
        self.check_slots()
        for key in self.idle_keys(self.model) if self.model else ():
            raise Mistake(f"has no effect on this arm's {'block' if self.block else 'mixer'}. Remove it.", "model", key)
        return self


class Published(Settings):
    """A figure from elsewhere, shown beside ours and never mixed with them."""

    test: Label
    system: Label
    score: NonNegative
    source: Annotated[str, Field(min_length=1)]
    arm: Label | None = None
    """Our arm to show beside it."""


class RunsLine(Overrides):
    """Every listed arm, on every listed test, with every listed seed."""

    arms: Several[Label]
    tests: Several[Label]
    seeds: Several[Seed]
    vary: Axes = Field(default_factory=dict)
    """Settings with several values, such as {model.width: [32, 64]}. Each combination is a cell of its own."""

    def axes(self) -> dict[str, tuple[str, ...]]:
        """Each with its key path in the line."""
        return {key: ("vary", key) for key in self.vary}

    def overridden(self) -> set[str]:
        """The dotted keys that it sets over an arm's."""
        return {*given_keys(self), *self.axes()}

    @model_validator(mode="after")
    def _each_set_once(self) -> Self:
        for key, (where, *_) in self.axes().items():
            if key in given_keys(self):
                raise Mistake(f"is also under '{where}' in this line. Remove one of them.", *key.split("."))
        return self


class Round(Settings):
    node: Label | None = None
    """A kind of node from the site file; by default its first."""
    after: Items[Label] = ()
    """Rounds whose runs must all finish before this one starts."""
    only_if: Items[Label] = ()
    """Hypotheses on those rounds. This round is run only if one of them, as first registered, is supported."""
    pilot: bool = False
    """Show only familiar scores, so that settings can be tried without seeing a held-out one."""
    runs: Annotated[tuple[RunsLine, ...], Field(min_length=1)]


class Recording(Settings):
    """What is kept of a run. None of this changes its scores or its id."""

    checkpoint_seconds: Positive = 120.0
    curve_points: Annotated[int, Field(ge=1, le=1000), Whole] = 20
    """Times during training that the loss, both scores and all logged values are recorded."""
    curve_examples: Count = 256
    """Examples of each set behind a point of the curve."""
    keep_weights: bool = True
    """If false, weights are dropped once a run's measures are made."""

    def curve_steps(self, steps: int) -> set[int]:
        return {math.ceil(steps * point / self.curve_points) for point in range(1, self.curve_points + 1)}


class StudySettings(Settings):
    name: Annotated[str, AfterValidator(_folder_name)]
    question: str = ""
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    arms: Annotated[dict[Label, Arm], Field(min_length=1)]
    tests: Annotated[dict[Label, AnyData], Field(min_length=1)]
    rounds: Annotated[dict[Label, Round], Field(min_length=1)]
    checkpoint: Checkpoint = "last"
    """Which checkpoint gives a run's scores. Any but the last needs `train.validate_every`."""
    published: tuple[Published, ...] = ()
    measures: Measures = Measures()
    hypotheses: dict[Label, Hypothesis] = Field(default_factory=dict)
    record: Recording = Recording()
    budget_node_hours: NonNegative | None = None
    """No job is submitted or requeued that could take the study past this."""
