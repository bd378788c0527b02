"""Whether an arm's seeds land in two groups."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from heldout.statistics.base import Values

_FEWEST_TO_SPLIT = 8
_SMALLEST_GAP = 0.10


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
