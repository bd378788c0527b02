"""The permutation test, with Holm's correction."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from heldout.settings.base import Number
from heldout.statistics.base import POWER, TOLERANCE, DecisionRule, Values
from heldout.statistics.margin import margin_pass_rate

_EXACT_UP_TO = 200_000  # relabellings; ten seeds against ten make 184,756
_RESAMPLES = 99_999
_BLOCK = 2000
_MOST_SEEDS = 10_000

Alpha = Annotated[float, Field(gt=0, lt=1), Number]


class Permutation(DecisionRule):
    """A win is a one-sided p of at most `alpha`, after Holm's correction."""

    kind: Literal["permutation"]
    alpha: Alpha = 0.05

    def figures(self, a: Values, b: Values) -> dict[str, Any]:
        return {"p": permutation_p(a, b), "p_floor": permutation_floor(len(a), len(b))}

    def wins(self, found: Mapping[str, Any], min_effect: float, family: int) -> bool | None:
        if found["difference"] >= min_effect - TOLERANCE and found["p_holm"] <= self.alpha + TOLERANCE:
            return True
        if min_effect:
            highest = found["welch_interval"][1] if found["welch_interval"] else found["difference"]
            return None if highest >= min_effect - TOLERANCE else False
        return None if found["p_floor"] * family > self.alpha + TOLERANCE else False

    def words(self) -> str:
        return f"by a permutation test at {self.alpha:g}, with Holm's correction"

    def pass_rate(self, n: int, m: int, effect: float, family: int) -> float:
        return permutation_power(n, m, self.alpha / family, effect)  # at Holm's strictest step

    def seeds_needed(self, effect: float, family: int) -> int | None:
        return seeds_for_permutation(self.alpha / family, effect)


def permutation_floor(n: int, m: int) -> float:
    """The smallest p that this many seeds can give."""
    ways = math.comb(n + m, n)
    return 1 / ways if ways <= _EXACT_UP_TO else 1 / (_RESAMPLES + 1)


def permutation_p(a: Values, b: Values) -> float:
    """Exact up to about ten seeds an arm, and from seeded resampling beyond."""
    values, is_exact = np.array([*a, *b]), math.comb(len(a) + len(b), len(a)) <= _EXACT_UP_TO
    # The first arm's sum orders relabellings as the difference does.
    reached = values[: len(a)].sum() - 1e-12 * np.abs(values).sum()
    relabellings = _relabellings(len(a), len(b))
    as_good = sum(
        int((np.unpackbits(bits, axis=1, count=len(values)) @ values >= reached).sum()) for bits in relabellings
    )
    return as_good / sum(map(len, relabellings)) if is_exact else (as_good + 1) / (_RESAMPLES + 1)


@lru_cache(maxsize=4)
def _relabellings(n: int, m: int) -> list[NDArray[np.uint8]]:
    """Blocks of packed bits, [relabelling, seed], set for the first arm. scipy would make them anew for every test."""
    if (ways := math.comb(n + m, n)) <= _EXACT_UP_TO:
        first = np.full((ways, n + m), n > m)
        np.put_along_axis(first, np.array(list(combinations(range(n + m), min(n, m)))), n <= m, axis=1)
        return np.array_split(np.packbits(first, axis=1), math.ceil(ways / _BLOCK))
    random, sizes = np.random.RandomState(0), np.diff([*range(0, _RESAMPLES, _BLOCK), _RESAMPLES])
    return [np.packbits(random.random_sample((size, n + m)).argsort(axis=1) < n, axis=1) for size in sizes]


def holm(ps: Values) -> list[float]:
    adjusted, largest = [1.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[index] = largest = max(largest, min(1.0, (len(ps) - rank) * ps[index]))
    return adjusted


def t_test_power(n: int, m: int, alpha: float, effect: float) -> float:
    from scipy import stats  # slow to import, and a dry run needs none

    return margin_pass_rate(n, m, stats.t.isf(alpha, n + m - 2) / math.sqrt(n * m / (n + m)), effect)


def permutation_power(n: int, m: int, alpha: float, effect: float) -> float:
    """A t-test's, which is close; but none at all if the exact test cannot reach `alpha`."""
    return t_test_power(n, m, alpha, effect) if permutation_floor(n, m) <= alpha + 1e-12 else 0.0


def seeds_for_permutation(alpha: float, effect: float) -> int | None:
    from scipy import stats  # slow to import, and a dry run needs none

    guess = 2 * ((stats.norm.isf(alpha) + stats.norm.ppf(POWER)) / effect) ** 2  # always a little low
    tried = range(max(2, int(guess)), min(int(guess) + 50, _MOST_SEEDS))
    return next((n for n in tried if permutation_power(n, n, alpha, effect) >= POWER), None)
