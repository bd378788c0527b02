"""What a design can detect, and how many fresh seeds would settle a comparison that cannot tell."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from statistics import fmean, stdev, variance

from heldout.analysis.contrasts import Contrast
from heldout.analysis.evidence import FEWEST_SEEDS
from heldout.statistics.base import POWER, Trial
from heldout.statistics.permutation import Permutation
from heldout.study.comparisons import Plan
from heldout.study.hypotheses import Rule


@dataclass(frozen=True)
class Sensitivity:
    """Rates for one comparison, and `overall` for the hypothesis if its tests were independent."""

    seeds: int
    false_positive_rate: float
    false_positive_rate_two_modes: float | None
    false_positive_rate_overall: float
    power: float
    power_overall: float
    seeds_needed: int | None
    seeds_needed_permutation: int | None


def sensitivity(plan: Plan, effect: float, sd: float | None = None) -> Sensitivity | None:
    """Judged at its fewest seeds. None for a reference line, with one seed, or if the rule gives no rates.

    `min_effect` counts only if `sd` says how large it is.
    """
    from scipy import stats  # slow to import

    sizes = [(len(c.arm.cells), len(c.against.cells), c.is_paired) for c in plan.comparisons if c.against]
    if not sizes or min(min(n, m) for n, m, _ in sizes) < 2:
        return None
    (n, m, paired), rule, tests = min(sizes, key=lambda size: min(size[:2])), plan.rule, len(plan.tests)
    test, trial = rule.test, Trial(n, m, effect, rule.min_effect / sd if sd else 0.0, plan.family, paired)
    false, power = test.pass_rate(replace(trial, effect=0.0)), test.pass_rate(trial)
    if false is None or power is None:
        return None
    by_permutation = Permutation(kind="permutation", alpha=rule.alpha).seeds_needed(trial)
    any_arm = 1 - (1 - false) ** (len(sizes) // tests)
    overall = (float(stats.binom.sf(plan.wins_needed - 1, tests, rate)) for rate in (any_arm, power))
    rates = (false, test.two_mode_rate(trial), next(overall), power, next(overall))
    return Sensitivity(min(n, m), *rates, test.seeds_needed(trial), by_permutation)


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
