"""One comparison's numbers: the difference that the rule looks at, and the context beside it."""

import math
from collections.abc import Sequence
from statistics import fmean

from pydantic import Field

from heldout.analysis import seed_groups
from heldout.analysis.background import Background
from heldout.analysis.evidence import Evidence, Interval, Lookup, weigh
from heldout.analysis.scores import Stored
from heldout.settings.base import Fields
from heldout.statistics.base import TOLERANCE, Statistic, Values
from heldout.statistics.improvement import Improvement
from heldout.statistics.permutation import Permutation
from heldout.statistics.welch import Welch, intervals
from heldout.study.axes import Shown
from heldout.study.comparisons import Cell, Comparison, Sample
from heldout.study.hypotheses import Rule

CEILING = 0.98
_ALWAYS = (Improvement(kind="improvement"), Permutation(kind="permutation"), Welch(kind="welch"))


class Seeds(Fields):
    label: str
    planned: int
    planned_seeds: tuple[int, ...] = ()
    values: dict[int, float]
    mean: float | None
    familiar_mean: float | None
    two_groups: bool | None
    parameters: int | None
    tokens: int | None  # of training, as are the FLOPs; means over the seeds
    flops: float | None
    tuned: dict[str, Shown] = Field(default_factory=dict, exclude_if=lambda values: not values)
    at_edge: list[str] = Field(default_factory=list, exclude_if=lambda keys: not keys)  # of the grid, among those keys


class Contrast(Fields, frozen=False):
    arm: Seeds
    against: Seeds | None
    complete: bool
    evidence: Evidence = "cannot_tell"
    because: list[str] = Field(default_factory=list)
    paired: bool = False
    chance: float | None = None
    difference: float | None = None
    margin: float | None = None
    win: bool | None = None  # None: it cannot be told
    lead: bool = False
    p: float | None = None
    p_floor: float | None = None
    p_holm: float | None = None  # over all comparisons
    p_adjusted: float | None = None  # for the choices that the rule leaves
    interval: Interval | None = None  # 95%
    interval_90: Interval | None = None
    welch_interval: tuple[float, float] | None = None
    probability_of_improvement: float | None = None
    familiar_difference: float | None = None
    baseline_familiar: float | None = None
    flags: list[str]
    missing: list[str]
    reruns: dict[str, list[float | None]] = Field(default_factory=dict)  # the earlier scores of each run set aside
    statistics: dict[str, float] = Field(default_factory=dict, exclude_if=lambda found: not found)


def contrast(
    comparison: Comparison,
    rule: Rule,
    lookup: Lookup,
    others: Sequence[Statistic] = (),
    background: Background | None = None,
) -> Contrast:
    arm = _seeds(comparison.arm, lookup, background := background or Background())
    against = _seeds(comparison.against, lookup, background) if comparison.against else None
    missing = [cell.label for cell in _missing(comparison, rule, lookup)]
    made = Contrast(arm=arm, against=against, complete=not missing, flags=[], missing=missing)
    made.paired, ends = comparison.is_paired, []
    if comparison.baseline:
        made.baseline_familiar = _familiar_mean(comparison.baseline.cells, lookup)
    # A diverged run has no perplexity, and leaving it out would flatter its arm. Then nothing can be told.
    if not missing and all(len(side.values) == side.planned for side in (arm, against) if side):
        other = against.values.values() if against else [rule.reaches or 0] * arm.planned
        a, b = ([_sign(rule) * value for value in side] for side in (arm.values.values(), other))
        made.difference, made.chance = fmean(a) - fmean(b), background.chance(comparison.test, rule.score)
        if min(len(a), len(b)) > 1:
            ends = [(low, high) for low, high in intervals(a, b, made.paired, 0.95, 0.9).tolist()]
            made.interval, made.interval_90 = ends
        if against:
            _compare(made, a, b, rule, others)
        else:
            made.margin = 0.0
    made.evidence, made.because = weigh(comparison, rule, lookup, background, ends)
    made.reruns = {
        cell.label: earlier for cell in comparison.cells() if lookup(cell) and (earlier := background.earlier(cell))
    }
    made.flags = _flags(made, comparison, rule, lookup, background)
    return made


def _missing(comparison: Comparison, rule: Rule, lookup: Lookup) -> list[Cell]:
    """A table may have no familiar scores at all; but if the rule uses them, a gap among them is missing."""
    scores = {cell: lookup(cell) for cell in comparison.cells()}
    needs_familiar = rule.uses_familiar and any(score and "familiar" in score.values for score in scores.values())
    return [
        cell
        for cell, score in scores.items()
        if score is None
        or (score.value(cell.metric) is None and not (score.diverged or score.leaked))
        or (needs_familiar and "familiar" not in score.values and not score.leaked)
    ]


def _sign(rule: Rule) -> int:
    """Differences are in the arm's favour: where lower is better, they are the other side less the arm."""
    return -1 if rule.lower_is_better else 1


def _value(cell: Cell, lookup: Lookup) -> float | None:
    return score.value(cell.metric) if (score := lookup(cell)) else None


def _start(cell: Cell, lookup: Lookup) -> float | None:
    """A diverged run's 0 would make the whole of the other score a gain."""
    return None if (score := lookup(cell)) and score.diverged else _value(cell, lookup)


def _compare(made: Contrast, a: Values, b: Values, rule: Rule, others: Sequence[Statistic]) -> None:
    against = made.against
    if against and made.arm.familiar_mean is not None and against.familiar_mean is not None:
        made.familiar_difference = made.arm.familiar_mean - against.familiar_mean
    if min(len(a), len(b)) > 1:
        made.margin = rule.test.margin(a, b, made.paired, rule.min_effect)
    fitting = (one for one in (*_ALWAYS, *others, rule.test) if min(len(a), len(b)) >= one.fewest_seeds)
    for one in {one.kind: one for one in fitting}.values():
        for name, value in one.figures(a, b, made.paired).items():
            if one.is_built_in():
                setattr(made, name, value)
            elif math.isfinite(value):
                made.statistics[name] = value


def _seeds(sample: Sample, lookup: Lookup, background: Background) -> Seeds:
    values = {}
    for index, cell in enumerate(sample.cells):
        end = _value(cell, lookup)
        start = _start(sample.starts[index], lookup) if sample.starts else 0.0
        if end is not None and start is not None:
            values[cell.seed] = end - start
    results = [score.result for score in map(lookup, sample.cells) if isinstance(score, Stored)]
    efforts = [(result.parameters, result.tokens, result.flops) for result in results if result.parameters]
    means = [round(fmean(column)) for column in zip(*efforts, strict=True)]
    parameters, tokens, flops = means or (None, None, None)
    tuned, at_edge = background.tuned(sample.cells[0])
    return Seeds(
        tuned=dict(tuned),
        at_edge=at_edge,
        parameters=parameters,
        tokens=tokens,
        flops=flops,
        label=sample.label,
        planned=len(sample.cells),
        planned_seeds=tuple(cell.seed for cell in sample.cells),
        values=values,
        mean=fmean(values.values()) if values else None,
        familiar_mean=_familiar_mean(sample.cells, lookup),
        two_groups=seed_groups.in_two_groups(list(values.values())),
    )


def _familiar_mean(cells: tuple[Cell, ...], lookup: Lookup) -> float | None:
    known = [score.values["familiar"] for score in map(lookup, cells) if score and "familiar" in score.values]
    return fmean(known) if len(known) == len(cells) else None


def _flags(made: Contrast, comparison: Comparison, rule: Rule, lookup: Lookup, background: Background) -> list[str]:
    scores = list(filter(None, map(lookup, comparison.cells())))
    attempts = [attempt for score in scores if isinstance(score, Stored) for attempt in score.result.provenance]
    floor, baseline = rule.familiar_floor, made.baseline_familiar
    raised = {
        "unreadable": floor is not None and baseline is not None and baseline < floor - TOLERANCE,
        "ceiling": made.complete and not rule.lower_is_better and _at_ceiling(comparison, lookup),
        "diverged run": any(score.diverged for score in scores),
        "leak": any(score.leaked for score in scores),
        "rerun": bool(made.reruns),
        "edge of grid": any(side.at_edge for side in (made.arm, made.against) if side)
        or any(background.tuned(side.starts[0])[1] for side in comparison.samples() if side.starts),
        "one side tuned": len({bool(side.cells[0].tuning) for side in (comparison.arm, comparison.against) if side})
        > 1,
        "collapsed kit": any(score.collapsed for score in scores),
        "seeds in two groups": any(side.two_groups for side in (made.arm, made.against) if side),
        **{mark: True for score in scores for mark in score.marks},
        "mixed hardware": len({attempt.hardware for attempt in attempts}) > 1,
        "mixed source": len({attempt.source for attempt in attempts}) > 1,
    }
    return [flag for flag, is_raised in raised.items() if is_raised]


def _at_ceiling(comparison: Comparison, lookup: Lookup) -> bool:
    if comparison.against is None:
        return False
    sides = (comparison.arm, comparison.against)
    return all(fmean(_value(cell, lookup) or 0 for cell in side.cells) >= CEILING for side in sides)
