"""Welch's interval."""

import warnings
from typing import Any, Literal

import numpy as np

from heldout.statistics.base import Statistic, Values


class Welch(Statistic):
    """The 95% interval of the difference in means."""

    kind: Literal["welch"]

    def figures(self, a: Values, b: Values) -> dict[str, Any]:
        return {"welch_interval": welch_interval(a, b)}


def welch_interval(a: Values, b: Values) -> tuple[float, float] | None:
    """Undefined when neither arm varies."""
    from scipy import stats  # slow to import, and a dry run needs none

    if sum(np.var(arm, ddof=1) / len(arm) for arm in (a, b)) < 1e-24:
        return None
    with warnings.catch_warnings(action="ignore"):  # of an arm whose seeds are all alike
        low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    return float(low), float(high)
