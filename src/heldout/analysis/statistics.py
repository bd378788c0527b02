"""Statistics on the seeds of two arms. Tests are one-sided: is the first better?"""

import math
import statistics
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import special

Values = Sequence[float]

_EXACT_UP_TO = 200_000  # relabellings; ten seeds against ten make 184,756
_RESAMPLES = 99_999
_BLOCK = 2000
_FEWEST_TO_SPLIT = 8
_SMALLEST_GAP = 0.10


def pooled_sd(a: Values, b: Values) -> float:
    """With ddof 1, each arm weighted by its degrees of freedom."""
    squares = sum((len(arm) - 1) * statistics.variance(arm) for arm in (a, b))
    return math.sqrt(squares / (len(a) + len(b) - 2))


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


def welch_interval(a: Values, b: Values) -> tuple[float, float] | None:
    """The 95% interval of the difference in means; undefined when neither arm varies."""
    errors = [statistics.variance(arm) / len(arm) for arm in (a, b)]
    if sum(errors) < 1e-24:
        return None
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(a) - 1) + errors[1] ** 2 / (len(b) - 1))
    half = float(special.stdtrit(freedom, 0.975)) * math.sqrt(sum(errors))
    difference = statistics.fmean(a) - statistics.fmean(b)
    return difference - half, difference + half


def probability_of_improvement(a: Values, b: Values) -> float:
    """The share of pairs of seeds in which the first arm is ahead; a tie counts half."""
    return float((np.sign(np.subtract.outer(a, b).round(12)).mean() + 1) / 2)


def in_two_groups(values: Values) -> bool | None:
    """Whether the seeds split more cleanly than 95% of uniform samples do. None: too few to tell."""
    if len(values) < _FEWEST_TO_SPLIT:
        return None
    if max(values) - min(values) < _SMALLEST_GAP:
        return False
    share, gap = _best_split(np.array([values]))
    return bool(share[0] > split_cutoff(len(values)) and gap[0] >= _SMALLEST_GAP)


@cache
def split_cutoff(n: int) -> float:
    samples = np.random.RandomState(0).random_sample((min(40_000, 2_000_000 // n), n))
    return float(np.quantile(_best_split(samples)[0], 0.95))


def _best_split(samples: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each row's best cut with two or more a side: the share of variance between groups, and their gap."""
    n = samples.shape[1]
    centred = np.sort(samples, axis=1) - samples.mean(axis=1, keepdims=True)
    low = np.arange(2, n - 1)
    gaps = -centred.cumsum(axis=1)[:, low - 1] * n / (low * (n - low))
    between = gaps**2 * low * (n - low) / n
    return between.max(axis=1) / (centred**2).sum(axis=1), gaps[np.arange(len(gaps)), between.argmax(axis=1)]
