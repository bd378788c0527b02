"""What a design can and cannot detect. Effects are in standard deviations between seeds."""

from dataclasses import dataclass, replace

from scipy import stats

from heldout.statistics.base import Trial
from heldout.statistics.permutation import Permutation
from heldout.study.comparisons import Plan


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
