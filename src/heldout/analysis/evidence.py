"""What one comparison's numbers can bear, whatever the rule makes of them."""

from collections.abc import Callable
from statistics import fmean
from typing import Any, Literal

from heldout.analysis.background import Background
from heldout.analysis.scores import Score
from heldout.statistics.base import TOLERANCE
from heldout.study.comparisons import Cell, Comparison
from heldout.study.hypotheses import Rule
from heldout.tasks.base import FAMILIAR_SCORES, LABEL_SCORES

Evidence = Literal["better", "worse", "equivalent", "cannot_tell"]
Interval = tuple[float, float]
Lookup = Callable[[Cell], Score | None]

FEWEST_SEEDS = 5  # the front-end study's own lead passed any interval on three, and was false
NEAR_CHANCE = 0.02  # of a share, or of a chance level in other units


def by_intervals(wide: Interval, narrow: Interval, band: float | None) -> tuple[Evidence, list[str]]:
    """From the 95% and the 90% interval. A sure difference that is too small to matter counts as equivalent."""
    sign: Evidence | None = "better" if wide[0] > TOLERANCE else "worse" if wide[1] < -TOLERANCE else None
    if band and max(map(abs, narrow)) <= band + TOLERANCE:
        return "equivalent", [f"slightly_{sign}"] * bool(sign)
    return (sign, []) if sign else ("cannot_tell", ["wide_interval"])


def weigh(
    comparison: Comparison, rule: Rule, lookup: Lookup, background: Background, ends: list[Interval]
) -> tuple[Evidence, list[str]]:
    """`ends` has the two intervals, if every seed has a score and there are two or more."""
    sides = [side for side in (comparison.arm, comparison.against) if side]
    groups = [cells for side in sides for cells in (side.cells, side.starts) if cells]
    scores = [[lookup(cell) for cell in cells] for cells in groups]
    known = [score for group in scores for score in group if score]
    means = [
        _mean([s and s.value(c.metric) for s, c in zip(*pair, strict=True)])
        for pair in zip(scores, groups, strict=True)
    ]
    unlearned = _unlearned(scores, comparison.test, rule, background)
    whole = [mean for mean in means if mean is not None] if comparison.against and None not in means else []
    causes = {
        "leak": any(score.leaked for score in known),
        "diverged": any(score.diverged for score in known),
        "floor": whole and _at_floor(whole, background.chance(comparison.test, rule.score), rule),
        "ceiling": whole
        and not rule.lower_is_better
        and 1 - min(whole) <= (rule.min_effect or rule.band or 0) + TOLERANCE,
        "not_learned": all(unlearned),
        "too_few_seeds": min(len(side.cells) for side in sides) < FEWEST_SEEDS,
    }
    because = [cause for cause, holds in causes.items() if holds]
    if (None in means or not (ends or because)) and not (causes["leak"] or causes["diverged"]):
        because.insert(0, "incomplete")
    evidence: Evidence = "cannot_tell"
    if not because:
        evidence, because = by_intervals(ends[0], ends[1], rule.band)
    return evidence, because + ["differ_in_learning"] * (any(unlearned) and not all(unlearned))


def _unlearned(scores: list[list[Score | None]], test: str, rule: Rule, background: Background) -> list[bool]:
    """A rule on labels asks for a share of the way from chance to all labels: a long example is seldom wholly right."""
    if rule.score in FAMILIAR_SCORES:
        return [False] * len(scores)
    name, line = "familiar", rule.familiar_floor or background.learned_above(test)
    if rule.score in LABEL_SCORES and rule.familiar_floor is None:
        chance = background.chance(test, name := "familiar_labels") or 0
        line = chance + (1 - chance) * line
    means = (_mean([score and score.value(name) for score in group]) for group in scores)
    return [mean is not None and mean < line - TOLERANCE for mean in means]


def _mean(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)


def _at_floor(means: list[float], chance: float | None, rule: Rule) -> bool:
    if chance is None:
        return False
    if rule.lower_is_better:
        return min(means) >= chance * (1 - NEAR_CHANCE)
    return max(means) <= chance + NEAR_CHANCE + TOLERANCE
