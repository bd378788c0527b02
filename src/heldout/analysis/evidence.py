"""What one comparison's numbers can bear, whatever the rule makes of them."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from heldout.analysis.background import Background
from heldout.analysis.scores import Score
from heldout.statistics.base import TOLERANCE
from heldout.study.comparisons import Cell, Comparison
from heldout.study.hypotheses import Rule
from heldout.study.metrics import metric

Evidence = Literal["better", "worse", "equivalent", "cannot_tell"]
Interval = tuple[float, float]
Lookup = Callable[[Cell], Score | None]

FEWEST_SEEDS = 5  # the front-end study's own lead passed any interval on three, and was false
NEAR_CHANCE = 0.02  # of a share, or of a chance level in other units


def by_intervals(wide: Interval, narrow: Interval, band: float | None) -> tuple[Evidence, list[str]]:
    """From the 95% and the 90% interval. A sure difference that is too small to matter counts as equivalent."""
    sign: Evidence | None = "better" if wide[0] > TOLERANCE else "worse" if wide[1] < -TOLERANCE else None
    if band and max(map(abs, narrow)) <= band + TOLERANCE:
        return "equivalent", [f"slightly_{sign}"] if sign else []
    return (sign, []) if sign else ("cannot_tell", ["wide_interval"])


@dataclass(frozen=True)
class Column:
    """The scores of some cells, seed by seed."""

    cells: tuple[Cell, ...]
    scores: list[Score | None]

    def values(self, name: str = "") -> list[float | None]:
        """By default, of the metric that the cells name."""
        pairs = zip(self.cells, self.scores, strict=True)
        return [score.value(name or cell.metric) if score else None for cell, score in pairs]

    def mean(self, name: str = "") -> float | None:
        """None unless every seed has a value."""
        known = [value for value in self.values(name) if value is not None]
        return fmean(known) if len(known) == len(self.cells) else None


def weigh(
    columns: list[Column], comparison: Comparison, rule: Rule, background: Background, ends: list[Interval]
) -> tuple[Evidence, list[str]]:
    """`columns` are those of the two sides. `ends` has the two intervals, if there are any."""
    known = [score for column in columns for score in column.scores if score]
    means = [mean for column in columns if (mean := column.mean()) is not None]
    unlearned = _unlearned(columns, comparison.test, rule, background)
    is_whole = len(means) == len(columns)
    has_two_means = is_whole and comparison.against is not None
    room = (rule.min_effect or rule.band or 0) + TOLERANCE
    causes = {
        "leak": any(score.leaked for score in known),
        "diverged": any(score.diverged for score in known),
        "floor": has_two_means and _at_floor(means, background.chance(comparison.test, rule.score), rule),
        "ceiling": has_two_means and has_ceiling(rule) and 1 - min(means) <= room,
        "not_learned": all(unlearned),
        "too_few_seeds": min(len(column.cells) for column in columns) < FEWEST_SEEDS,
    }
    because = [cause for cause, holds in causes.items() if holds]
    if not (is_whole and (ends or because)) and not (causes["leak"] or causes["diverged"]):
        because.insert(0, "incomplete")
    evidence: Evidence = "cannot_tell"
    if not because:
        evidence, because = by_intervals(ends[0], ends[1], rule.band)
    if any(unlearned) and not all(unlearned):
        because.append("differ_in_learning")
    return evidence, because


def has_ceiling(rule: Rule) -> bool:
    return metric(rule.score).is_share and not rule.lower_is_better


def _unlearned(columns: list[Column], test: str, rule: Rule, background: Background) -> list[bool]:
    """A rule on labels asks for a share of the way from chance to all labels: a long example is seldom wholly right."""
    name, line, judged = "familiar", rule.familiar_floor or background.learned_above(test), metric(rule.score)
    if judged.set == "familiar":
        return [False]
    if judged.of_labels and rule.familiar_floor is None:
        chance = background.chance(test, name := "familiar_labels") or 0
        line = chance + (1 - chance) * line
    return [(mean := column.mean(name)) is not None and mean < line - TOLERANCE for column in columns]


def _at_floor(means: list[float], chance: float | None, rule: Rule) -> bool:
    if chance is None:
        return False
    if rule.lower_is_better:
        return min(means) >= chance * (1 - NEAR_CHANCE)
    return max(means) <= chance + NEAR_CHANCE + TOLERANCE
