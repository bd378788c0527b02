"""Expand a study's rounds into runs."""

from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from heldout.errors import suggest
from heldout.study.model import ModelSettings, TrainSettings
from heldout.study.runs import Measure, Run, RunSettings
from heldout.study.schema import AnyData, RunsLine, StudySettings
from heldout.study.settings import Mistake

MAX_RUNS = 50_000

_At = tuple[str | int, ...]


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


def resolve_tests(study: StudySettings) -> dict[str, AnyData]:
    resolved = {}
    for name, test in study.tests.items():
        try:
            resolved[name] = test.resolved()
        except Mistake as mistake:
            raise mistake.under("tests", name) from None
    return resolved


def expand(study: StudySettings, tests: dict[str, AnyData]) -> list[Run]:
    lines = [(name, i, line) for name, r in study.rounds.items() for i, line in enumerate(r.runs)]
    total = sum(len(line.arms) * len(line.tests) * len(line.seeds) for _, _, line in lines)
    if total > MAX_RUNS:
        raise Mistake(f"make {total:,} runs, past the limit of {MAX_RUNS:,}. Split the study.", "rounds")
    runs: dict[tuple[str, str, str, int], Run] = {}
    for name, index, line in lines:
        at = ("rounds", name, "runs", index)
        for run in _line_runs(study, tests, name, line, at):
            if runs.setdefault((name, run.test, run.arm, run.seed), run) is not run:
                raise Mistake(f"{run.label} is already in an earlier line. List it once.", *at, "seeds")
    return list(runs.values())


def _line_runs(study: StudySettings, tests: dict[str, AnyData], round_: str, line: RunsLine, at: _At) -> Iterator[Run]:
    require_known(line.arms, study.arms, "arm", *at, "arms")
    require_known(line.tests, study.tests, "test", *at, "tests")
    for test in line.tests:
        for arm in line.arms:
            layers: dict[_At, Any] = {
                (): study,
                ("tests", test): study.tests[test],
                ("arms", arm): study.arms[arm],
                at: line,
            }
            front_end = study.arms[arm].front_end
            first = RunSettings(
                data=tests[test],
                front_end=front_end,
                model=_model(layers, tests[test].model_defaults),
                train=TrainSettings(**_merged(layers, "train")),
                seed=0,
            )
            recipe, data_id = first.recipe(), first.data.id
            trained_at = getattr(front_end, "refine", 0)
            others = sorted(set(study.measures.refine) - {trained_at}) if trained_at else []
            measures = tuple(Measure(refine=refine) for refine in others)
            for seed in line.seeds:
                settings = first.model_copy(update={"seed": seed})
                yield Run(round_, test, arm, seed, settings.id(recipe), data_id, settings, measures)


def _merged(layers: dict[_At, Any], key: str) -> dict[str, Any]:
    given = (getattr(layer, key) for layer in layers.values())
    return {name: getattr(part, name) for part in given if part for name in part.model_fields_set}


def _model(layers: dict[_At, Any], defaults: dict[str, Any]) -> ModelSettings:
    model = ModelSettings(**(defaults | _merged(layers, "model")))
    try:
        model.check()
    except Mistake as mistake:
        shaping = [
            (*at, "model", key)
            for at, layer in layers.items()
            for key in ("positions", "width", "heads")
            if layer.model and key in layer.model.model_fields_set
        ]
        raise mistake.under(*shaping[-1]) from None
    return model
