"""What a design can and cannot detect. Effects are in standard deviations between seeds."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import stats

from heldout.analysis.statistics import permutation_floor
from heldout.study.comparisons import Plan

_POWER = 0.8
_MOST_SEEDS = 10_000
# Seeds that land high or low, shaped after the front-end study's roles test.
_MODES, _MODE_SD = (0.20, 0.58), 0.05


def margin_pass_rate(n: int, m: int, margin_sds: float, effect: float) -> float:
    """Exact for normal scores. With no effect, it is the false-positive rate."""
    root = math.sqrt(n * m / (n + m))
    return float(stats.nct.sf(margin_sds * root, n + m - 2, effect * root))


@cache
def two_mode_false_positives(n: int, m: int, margin_sds: float, high_share: float = 0.5) -> float:
    random = np.random.RandomState(0)
    shape = (min(500_000, 8_000_000 // (n + m)), n + m)
    scores = random.choice(_MODES, shape, p=(1 - high_share, high_share)) + random.normal(0, _MODE_SD, shape)
    a, b = scores[:, :n], scores[:, n:]
    pooled = np.sqrt((n * a.var(axis=1) + m * b.var(axis=1)) / (n + m - 2))
    return float(np.mean(a.mean(axis=1) - b.mean(axis=1) > margin_sds * pooled))


def t_test_power(n: int, m: int, alpha: float, effect: float) -> float:
    return margin_pass_rate(n, m, stats.t.isf(alpha, n + m - 2) / math.sqrt(n * m / (n + m)), effect)


def permutation_power(n: int, m: int, alpha: float, effect: float) -> float:
    """A t-test's, which is close; but none at all if the exact test cannot reach `alpha`."""
    return t_test_power(n, m, alpha, effect) if permutation_floor(n, m) <= alpha + 1e-12 else 0.0


def seeds_for_permutation(alpha: float, effect: float) -> int | None:
    guess = 2 * ((stats.norm.isf(alpha) + stats.norm.ppf(_POWER)) / effect) ** 2  # always a little low
    tried = range(max(2, int(guess)), min(int(guess) + 50, _MOST_SEEDS))
    return next((n for n in tried if permutation_power(n, n, alpha, effect) >= _POWER), None)


def seeds_for_margin(margin_sds: float, effect: float) -> int | None:
    """None when the effect is within the margin: then more seeds only make the rule stricter."""
    tried = range(3, 1000) if effect > margin_sds else ()
    return next((n for n in tried if margin_pass_rate(n, n, margin_sds, effect) >= _POWER), None)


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


def sensitivity(plan: Plan, effect: float) -> Sensitivity | None:
    """Judged at its fewest seeds. None for a reference line, or with one seed."""
    sizes = [(len(c.arm.cells), len(c.against.cells)) for c in plan.comparisons if c.against]
    if not sizes or min(map(min, sizes)) < 2:
        return None
    (n, m), rule, tests = min(sizes, key=min), plan.rule, len(plan.tests)
    alpha = rule.alpha / len(sizes)  # Holm's strictest step
    by_permutation = seeds_for_permutation(alpha, effect)
    if rule.rule == "margin":
        false, power = (margin_pass_rate(n, m, rule.margin_sds, size) for size in (0, effect))
        two_modes, needed = (two_mode_false_positives(n, m, rule.margin_sds), seeds_for_margin(rule.margin_sds, effect))
    else:
        false, power = (permutation_power(n, m, alpha, size) for size in (0, effect))
        two_modes, needed = None, by_permutation
    any_arm = 1 - (1 - false) ** (len(sizes) // tests)
    overall = (float(stats.binom.sf(plan.wins_needed - 1, tests, rate)) for rate in (any_arm, power))
    return Sensitivity(min(n, m), false, two_modes, next(overall), power, next(overall), needed, by_permutation)
