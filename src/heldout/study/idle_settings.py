"""Settings that a study file gives, and that change none of the runs which they reach."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from heldout.specs.model import ModelSettings, TrainSettings
from heldout.study.runs import Run, RunSettings
from heldout.study.schema import StudySettings, given_keys

_At = tuple[str | int, ...]
_DEFAULTS = {"model": ModelSettings(), "train": TrainSettings()}


def _idle(run: RunSettings) -> dict[str, str]:
    """Each with why."""
    model, train, learner = run.model, run.train, run.learner
    rules: list[tuple[Any, ...]] = [
        (model.positions != "rotary", f"positions are {model.positions}, not rotary", "model.rotary_base"),
        (train.schedule != "wsd", f"the schedule is {train.schedule}", "train.decay_share", "train.decay_shape"),
        (not train.decay_share, "decay_share is 0", "train.decay_shape"),
        (not train.weight_decay, "weight_decay is 0", "train.decay_on", "train.decay_as"),
        (train.batch_tokens, "batch_tokens takes its place", "train.batch_size"),
        (not (train.validate_every or run.data.portion), "there is no validate_every", "train.validation_share"),
        (True, "no layer reads it", *(f"model.{key}" for key in run.idle_keys(model) if key != "positions")),
        *(
            (key not in used, f"it does not reach {learner.called}", f"{section}.{key}")
            for section, used in (("model", learner.model_keys), ("train", learner.train_keys))
            for key in type(_DEFAULTS[section]).model_fields
        ),
    ]
    return {key: why for applies, why, *keys in rules if applies for key in keys}


def idle_settings(study: StudySettings, runs: Iterable[Run]) -> Iterator[tuple[_At, str]]:
    """An axis is named for each arm on which it is idle, since it would train equal models again."""
    reasons: dict[tuple[_At, str], list[str | None]] = defaultdict(list)
    for run in {(run.round, run.line, run.test, run.arm, run.recipe): run for run in runs}.values():
        line, at = study.rounds[run.round].runs[run.line], ("rounds", run.round, "runs", run.line)
        idle, arm = _idle(run.settings), study.arms[run.arm]
        overridden = dict.fromkeys(line.overridden(), "every line of runs with this arm overrides it")
        layers: dict[_At, Any] = {
            (): study,
            ("tests", run.test): study.tests[run.test],
            ("arms", run.arm): arm,
            at: line,
        }
        for where, layer in layers.items():
            for key, value in given_keys(layer).items():
                section, _, name = key.partition(".")
                if value != getattr(_DEFAULTS[section], name) and (layer is arm or run.settings.learner.has_model):
                    reasons[(*where, section, name), ""].append((idle | overridden if layer is arm else idle).get(key))
        for key, where in line.axes().items():
            reasons[(*at, *where), f" on {run.arm}"].append(idle.get(key))
    for (where, whom), whys in reasons.items():
        if all(whys):
            yield where, f"has no effect{whom}, since {whys[0]}."
