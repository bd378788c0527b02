"""One comparison's numbers: the difference that the rule looks at, and the context beside it."""

from collections.abc import Callable
from statistics import fmean

from heldout.analysis import statistics
from heldout.analysis.evaluation import Score
from heldout.store.files import Part
from heldout.study.comparisons import Cell, Comparison, Sample
from heldout.study.hypotheses import Rule

Lookup = Callable[[Cell], Score | None]

TOLERANCE = 1e-12  # so that rounding in the last digit never decides a tie
CEILING = 0.98


class Seeds(Part):
    label: str
    planned: int
    values: dict[int, float]
    mean: float | None
    familiar_mean: float | None
    two_groups: bool | None


class Contrast(Part, frozen=False):
    arm: Seeds
    against: Seeds | None
    complete: bool
    difference: float | None = None
    margin: float | None = None
    win: bool | None = None  # None: it cannot be told
    lead: bool = False
    p: float | None = None
    p_floor: float | None = None
    p_holm: float | None = None
    welch_interval: tuple[float, float] | None = None
    probability_of_improvement: float | None = None
    familiar_difference: float | None = None
    baseline_familiar: float | None = None
    flags: list[str]
    missing: list[str]


def contrast(comparison: Comparison, rule: Rule, lookup: Lookup) -> Contrast:
    arm = _seeds(comparison.arm, rule.score, lookup)
    against = _seeds(comparison.against, rule.score, lookup) if comparison.against else None
    missing = [cell.label for cell in _missing(comparison, rule, lookup)]
    made = Contrast(arm=arm, against=against, complete=not missing, flags=[], missing=missing)
    if comparison.baseline:
        made.baseline_familiar = _familiar_mean(comparison.baseline.cells, lookup)
    if not missing:
        assert arm.mean is not None
        if against:
            _compare(made, against, rule)
        else:
            assert rule.reaches is not None
            made.difference, made.margin = arm.mean - rule.reaches, 0.0
    made.flags = _flags(made, comparison, rule, lookup)
    return made


def _missing(comparison: Comparison, rule: Rule, lookup: Lookup) -> list[Cell]:
    """A table may have no familiar scores at all; but if the rule uses them, a gap among them is missing."""
    scores = {cell: lookup(cell) for cell in comparison.cells()}
    needs_familiar = rule.uses_familiar and any(score and score.familiar is not None for score in scores.values())
    return [
        cell
        for cell, score in scores.items()
        if score is None or getattr(score, rule.score) is None or (needs_familiar and score.familiar is None)
    ]


def _compare(made: Contrast, against: Seeds, rule: Rule) -> None:
    a, b = list(made.arm.values.values()), list(against.values.values())
    made.difference = fmean(a) - fmean(b)
    made.probability_of_improvement = statistics.probability_of_improvement(a, b)
    if made.arm.familiar_mean is not None and against.familiar_mean is not None:
        made.familiar_difference = made.arm.familiar_mean - against.familiar_mean
    if min(len(a), len(b)) > 1:
        made.margin = rule.margin_sds * statistics.pooled_sd(a, b) if rule.rule == "margin" else rule.min_effect
        made.p, made.p_floor = statistics.permutation_p(a, b), statistics.permutation_floor(len(a), len(b))
        made.welch_interval = statistics.welch_interval(a, b)


def _seeds(sample: Sample, score: str, lookup: Lookup) -> Seeds:
    values = {}
    for index, cell in enumerate(sample.cells):
        end = getattr(lookup(cell), score, None)
        start = getattr(lookup(sample.starts[index]), score, None) if sample.starts else 0.0
        if end is not None and start is not None:
            values[cell.seed] = end - start
    return Seeds(
        label=sample.label,
        planned=len(sample.cells),
        values=values,
        mean=fmean(values.values()) if values else None,
        familiar_mean=_familiar_mean(sample.cells, lookup),
        two_groups=statistics.in_two_groups(list(values.values())),
    )


def _familiar_mean(cells: tuple[Cell, ...], lookup: Lookup) -> float | None:
    known = [score.familiar for score in map(lookup, cells) if score and score.familiar is not None]
    return fmean(known) if len(known) == len(cells) else None


def _flags(made: Contrast, comparison: Comparison, rule: Rule, lookup: Lookup) -> list[str]:
    scores = list(filter(None, map(lookup, comparison.cells())))
    floor, baseline = rule.familiar_floor, made.baseline_familiar
    raised = {
        "unreadable": floor is not None and baseline is not None and baseline < floor - TOLERANCE,
        "ceiling": made.complete and _at_ceiling(comparison, rule.score, lookup),
        "diverged run": any(score.diverged for score in scores),
        "collapsed kit": any(score.collapsed for score in scores),
        "seeds in two groups": any(side.two_groups for side in (made.arm, made.against) if side),
        "capped": any(score.capped for score in scores),
        "mixed hardware": len({name for score in scores for name in score.hardware}) > 1,
        "mixed source": len({name for score in scores for name in score.sources}) > 1,
    }
    return [flag for flag, is_raised in raised.items() if is_raised]


def _at_ceiling(comparison: Comparison, score: str, lookup: Lookup) -> bool:
    if comparison.against is None:
        return False
    sides = (comparison.arm, comparison.against)
    return all(fmean(getattr(lookup(cell), score) for cell in side.cells) >= CEILING for side in sides)
