"""What to do about a comparison that cannot tell: how many fresh seeds would settle it, or why none would."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from heldout.analysis.contrasts import Contrast
from heldout.analysis.evidence import FEWEST_SEEDS
from heldout.statistics.base import POWER
from heldout.study.hypotheses import Rule

MOST_SEEDS = 1000
_LEAD_SDS = 2.1  # a lead cleared 2, and this is what five seeds find
_NEEDS_SEEDS = {"wide_interval", "too_few_seeds"}
_REMEDIES = {
    "floor": "both sides are at chance. Hold out something closer to what is trained on, or use larger models",
    "ceiling": "both sides are at the ceiling. Make the test harder, or the models smaller",
    "not_learned": "neither side learned the familiar set. Train for more steps, tune the rate, or use larger models",
    "diverged": "a run diverged. Lower the learning rate, or tune it",
    "leak": "a model reads later tokens or other examples. Correct it, with the help of `heldout check`",
}


@dataclass(frozen=True)
class Size:
    seeds: int | None  # None: more than the most
    words: str


def remedies(one: Contrast) -> list[str]:
    """One for each cause that more seeds would leave as it is."""
    return [_REMEDIES[cause] for cause in one.because if cause in _REMEDIES]


def needs_seeds(one: Contrast) -> bool:
    return one.complete and not _NEEDS_SEEDS.isdisjoint(one.because) and not remedies(one)


def power(seeds: int, effect: float, has_two_samples: bool) -> float:
    """The chance that the 95% interval lies on the true side of zero. `effect` is in standard deviations."""
    from scipy import stats  # slow to import

    samples = 1 + has_two_samples
    freedom = samples * (seeds - 1)
    return float(stats.nct.sf(stats.t.isf(0.025, freedom), freedom, min(effect * math.sqrt(seeds / samples), 30)))


def _spread(one: Contrast) -> float:
    """Between seeds or, for pairs, of their differences. It is 0 if the seeds show none."""
    sides = [list(side.values.values()) for side in (one.arm, one.against) if side]
    if min(map(len, sides)) < 2:
        return 0
    return stdev(a - b for a, b in zip(*sides, strict=True)) if one.paired else math.sqrt(fmean(map(variance, sides)))


def sized(one: Contrast, rule: Rule, effect: float | None = None, seeds: int | None = None) -> Size:
    """For an effect that is chosen, never the one seen: a lead's own size is too large more often than not."""
    if not (spread := _spread(one)):
        return Size(seeds or FEWEST_SEEDS, "the seeds so far show no spread from which to work out the power")
    usual = max(spread * (_LEAD_SDS if one.lead else 1), rule.band or 0)
    sought = effect or rule.min_effect or rule.equivalent_within or usual
    has_two_samples = one.against is not None and not one.paired
    aim = f"for a true difference of {sought:.3g}, at the standard deviation seen ({spread:.3g})"
    seeds = seeds or bisect_left(
        range(MOST_SEEDS + 1), True, FEWEST_SEEDS, key=lambda n: power(n, sought / spread, has_two_samples) >= POWER
    )
    if seeds > MOST_SEEDS:
        return Size(None, f"{POWER:.0%} power {aim} takes over {MOST_SEEDS:,} seeds. Name a larger one with --effect")
    return Size(seeds, f"{power(seeds, sought / spread, has_two_samples):.0%} power {aim}")
