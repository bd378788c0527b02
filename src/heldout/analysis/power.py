"""What a design can and cannot detect. Effects are in standard deviations between seeds."""

from dataclasses import dataclass

from scipy import stats

from heldout.statistics.permutation import seeds_for_permutation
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


def sensitivity(plan: Plan, effect: float) -> Sensitivity | None:
    """Judged at its fewest seeds. None for a reference line, with one seed, or if the rule gives no rates."""
    sizes = [(len(c.arm.cells), len(c.against.cells)) for c in plan.comparisons if c.against]
    if not sizes or min(map(min, sizes)) < 2:
        return None
    (n, m), rule, tests = min(sizes, key=min), plan.rule, len(plan.tests)
    test, family = rule.test, len(sizes)
    false, power = (test.pass_rate(n, m, size, family) for size in (0, effect))
    if false is None or power is None:
        return None
    two_modes, needed = test.two_mode_rate(n, m), test.seeds_needed(effect, family)
    by_permutation = seeds_for_permutation(rule.alpha / family, effect)
    any_arm = 1 - (1 - false) ** (len(sizes) // tests)
    overall = (float(stats.binom.sf(plan.wins_needed - 1, tests, rate)) for rate in (any_arm, power))
    return Sensitivity(min(n, m), false, two_modes, next(overall), power, next(overall), needed, by_permutation)
