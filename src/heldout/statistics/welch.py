"""Intervals of the difference in means: Welch's, or for pairs, Student's on their differences."""

import warnings
from typing import Any, Literal

import numpy as np

from heldout.statistics.base import Statistic, Values


class Welch(Statistic):
    """The 95% interval of the difference in means."""

    is_always_shown = True

    kind: Literal["welch"]

    def figures(self, a: Values, b: Values, paired: bool) -> dict[str, Any]:
        return {"welch_interval": welch_interval(a, b, paired)}


def intervals(a: Any, b: Any, paired: bool, *levels: float) -> Any:
    """[level, 2, ...] for seeds on the last axis. Where nothing varies, it is the difference alone."""
    from scipy import stats  # slow to import, and a dry run needs none

    with warnings.catch_warnings(action="ignore"):  # of seeds that are all alike
        test = stats.ttest_rel(a, b, axis=-1) if paired else stats.ttest_ind(a, b, axis=-1, equal_var=False)
        ends = np.array([test.confidence_interval(level) for level in levels])
    return np.where(np.isfinite(ends), ends, np.mean(a, -1) - np.mean(b, -1))


def welch_interval(a: Values, b: Values, paired: bool = False) -> tuple[float, float] | None:
    """Undefined when nothing varies."""
    low, high = intervals(a, b, paired, 0.95)[0].tolist()
    return (low, high) if high - low > 1e-11 else None
