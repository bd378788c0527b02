"""Expand a study's rounds into runs."""

import math
from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from heldout.errors import suggest
from heldout.settings.base import Mistake, located
from heldout.settings.named_files import Surroundings
from heldout.specs.flops import plain_parameters
from heldout.specs.model import ModelSettings, TrainSettings
from heldout.study.matching import matched
from heldout.study.runs import Run, RunSettings
from heldout.study.schema import RunsLine, StudySettings
from heldout.tasks.base import AnyData

MAX_RUNS = 50_000
CHOOSING = "Choosing needs train.validate_every and a set to choose on, and measures are of the last checkpoint."

_At = tuple[str | int, ...]
_Layers = dict[_At, Any]  # whatever may hold `model` and `train`, weakest first
_LENGTHS = ("steps", "tokens", "tokens_per_parameter")


def require_known(names: Sequence[str], known: Collection[str], what: str, *at: str | int) -> None:
    for index, name in enumerate(names):
        if name not in known:
            raise Mistake(f"there is no {what} '{name}'. {suggest(name, known)}", *at, index)


def round_order(study: StudySettings) -> list[str]:
    """The rounds, each after those that it waits for."""
    for name, round_ in study.rounds.items():
        require_known(round_.after, study.rounds, "round", "rounds", name, "after")
    try:
        return list(TopologicalSorter({name: r.after for name, r in study.rounds.items()}).static_order())
    except CycleError as error:
        cycle = error.args[1]
        message = f"these rounds wait for each other: {' > '.join(cycle)}. Remove one 'after'."
        raise Mistake(message, "rounds", cycle[0], "after") from None


def _require_sound_matches(study: StudySettings) -> None:
    matches = {name: [arm.match.arm] for name, arm in study.arms.items() if arm.match}
    for name, (other,) in matches.items():
        if other not in study.arms:
            raise Mistake(f"there is no arm '{other}'. {suggest(other, study.arms)}", "arms", name, "match", "arm")
    try:
        TopologicalSorter(matches).prepare()
    except CycleError as error:
        cycle = error.args[1]
        message = f"these arms match each other: {' > '.join(cycle)}. Remove one 'match'."
        raise Mistake(message, "arms", cycle[0], "match", "arm") from None


class Expansion:
    def __init__(self, study: StudySettings, around: Surroundings) -> None:
        self.study, self.around = study, around
        self.benchmarks = study.measures.benchmarks(around)
        self.tests: dict[str, AnyData] = {}
        for name, test in study.tests.items():
            with located("tests", name):
                self.tests[name] = test.resolved(around)
        _require_sound_matches(study)
        self.matched: dict[tuple[str, str], RunSettings] = {}  # by arm and recipe: what it was matched to
        self.parts = {name: self._parts(name) for name in study.arms}
        for index, figure in enumerate(study.published):
            require_known([figure.test], study.tests, "test", "published", index, "test")
            require_known([figure.arm] if figure.arm else [], study.arms, "arm", "published", index, "arm")

    def _parts(self, arm: str) -> dict[str, Any]:
        with located("arms", arm):
            return self.study.arms[arm].resolved_slots(self.around)

    def runs(self) -> list[Run]:
        lines = [(name, i, line) for name, r in self.study.rounds.items() for i, line in enumerate(r.runs)]
        total = sum(len(line.arms) * len(line.tests) * len(line.seeds) for _, _, line in lines)
        if total > MAX_RUNS:
            raise Mistake(f"make {total:,} runs, past the limit of {MAX_RUNS:,}. Split the study.", "rounds")
        runs: dict[tuple[str, str, str, int], Run] = {}
        for name, index, line in lines:
            at = ("rounds", name, "runs", index)
            for run in self._line_runs(name, line, at):
                if runs.setdefault((name, run.test, run.arm, run.seed), run) is not run:
                    raise Mistake(f"{run.label} is already in an earlier line. List it once.", *at, "seeds")
        return list(runs.values())

    def _line_runs(self, round_: str, line: RunsLine, at: _At) -> Iterator[Run]:
        require_known(line.arms, self.study.arms, "arm", *at, "arms")
        require_known(line.tests, self.study.tests, "test", *at, "tests")
        for test in line.tests:
            for arm in line.arms:
                first = self._settings(test, arm, line, at)
                recipe, data_id = first.recipe(), first.data.id
                with located("measures", "others"):
                    measures = self.study.measures.of(first, self.benchmarks if first.data.window else {})
                own = self.study.arms[arm].checkpoint
                checkpoint = own or (self.study.checkpoint if first.learner.has_model else "last")
                for seed in line.seeds:
                    settings = first.model_copy(update={"seed": seed})
                    run_id = settings.id(recipe)
                    run = Run(round_, test, arm, seed, run_id, recipe, data_id, settings, measures, checkpoint)
                    if not run.yields(checkpoint) or (measures and checkpoint != "last"):
                        where = ("arms", arm) if own else ()
                        raise Mistake(f"{run.label} cannot give it. {CHOOSING}", *where, "checkpoint")
                    yield run

    def _settings(self, test: str, arm: str, line: RunsLine, at: _At) -> RunSettings:
        study, data = self.study, self.tests[test]
        layers: _Layers = {(): study, ("tests", test): study.tests[test], ("arms", arm): study.arms[arm], at: line}
        model = ModelSettings(**(data.model_defaults | _merged(layers, "model")))
        with located(*_last_to_set(layers, "model", "positions", "width", "kv_heads", "heads")):
            model.check()
        train = TrainSettings(**_merged(layers, "train"))
        with located(*_last_to_set(layers, "train", "batch_size", "gpus", "micro_batches")):
            train.check()
        if (budget := _last_to_set(layers, "train", *_LENGTHS)) and budget[-1] != "steps":
            shared = {key: layer for key, layer in layers.items() if key[:1] != ("arms",)}
            plain = ModelSettings(**_merged(shared, "model"))
            with located(*budget):
                train = train.model_copy(update={"steps": _budgeted_steps(train, str(budget[-1]), plain, data)})
        with located(*_last_to_set(layers, "train", "optimizer")):
            optimizer = train.optimizer.resolved(self.around)
        train = train.model_copy(update={"tokens": None, "tokens_per_parameter": None, "optimizer": optimizer})
        if not study.arms[arm].learner.has_model:  # none of the study's model or training settings reach it
            model, train = ModelSettings(), TrainSettings(threads=train.threads)
        settings = RunSettings(data=data, model=model, train=train, **self.parts[arm])
        with located("arms", arm):
            settings.check()
        if not (match := study.arms[arm].match):
            return settings
        section, _, key = match.by.partition(".")
        if section == "model" and (fixed := _last_to_set(layers, section, key))[:1] in (("arms",), ("rounds",)):
            raise Mistake(f"is what the 'match' of {arm} adjusts. Remove one of them.", *fixed)
        other = self._settings(test, match.arm, line, at)
        with located("arms", arm, "match"):
            settings = matched(settings, other, match.by, self.around)
        self.matched[arm, settings.recipe()] = other
        return settings


def _merged(layers: _Layers, key: str) -> dict[str, Any]:
    given = (getattr(layer, key) for layer in layers.values())
    return {name: getattr(part, name) for part in given if part for name in part.model_fields_set}


def _last_to_set(layers: _Layers, section: str, *keys: str) -> _At:
    """The key path of the last override among `keys`; empty if all have their defaults."""
    parts = ((at, getattr(layer, section)) for at, layer in layers.items())
    found = [(*at, section, key) for at, part in parts for key in keys if part and key in part.model_fields_set]
    if keys == _LENGTHS and len(found) > 1 and found[-1][:-1] == found[-2][:-1]:
        raise Mistake(f"sets the length of a run, and so does '{found[-2][-1]}'. Keep one.", *found[-1])
    return found[-1] if found else ()


def _budgeted_steps(train: TrainSettings, key: str, plain: ModelSettings, data: AnyData) -> int:
    if not data.window:
        raise Mistake(f"is for text, where every example is as long. Give 'steps' for {data.kind}.")
    if (tokens := getattr(train, key)) is None:
        raise Mistake("has no value. Give it one, or remove the key.")
    if key == "tokens_per_parameter":
        tokens *= plain_parameters(plain, data.size().vocabulary, data.window)
    return math.ceil(float(tokens) / (train.batch_size * data.window))
