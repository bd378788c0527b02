"""A win is a difference above some pooled standard deviations."""

import math
import statistics
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

import numpy as np

from heldout.settings.base import NonNegative
from heldout.statistics.base import POWER, TOLERANCE, DecisionRule, Values

# Seeds that land high or low, shaped after the front-end study's roles test.
_MODES, _MODE_SD = (0.20, 0.58), 0.05


class Margin(DecisionRule):
    """A win is a difference above some pooled standard deviations."""

    kind: Literal["margin"]
    margin_sds: NonNegative = 2.0

    def margin(self, a: Values, b: Values, min_effect: float) -> float:
        return self.margin_sds * pooled_sd(a, b)

    def wins(self, found: Mapping[str, Any], min_effect: float, family: int) -> bool:
        return bool(min_effect - TOLERANCE <= found["difference"] > found["margin"] + TOLERANCE)

    def words(self) -> str:
        return f"by more than {self.margin_sds:g} pooled standard deviations"

    def pass_rate(self, n: int, m: int, effect: float, family: int) -> float:
        return margin_pass_rate(n, m, self.margin_sds, effect)

    def two_mode_rate(self, n: int, m: int) -> float:
        return two_mode_false_positives(n, m, self.margin_sds)

    def seeds_needed(self, effect: float, family: int) -> int | None:
        return seeds_for_margin(self.margin_sds, effect)


def pooled_sd(a: Values, b: Values) -> float:
    """With ddof 1, each arm weighted by its degrees of freedom."""
    squares = sum((len(arm) - 1) * statistics.variance(arm) for arm in (a, b))
    return math.sqrt(squares / (len(a) + len(b) - 2))


def margin_pass_rate(n: int, m: int, margin_sds: float, effect: float) -> float:
    """Exact for normal scores. With no effect, it is the false-positive rate."""
    from scipy import stats  # slow to import, and a dry run needs none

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


def seeds_for_margin(margin_sds: float, effect: float) -> int | None:
    """None when the effect is within the margin: then more seeds only make the rule stricter."""
    tried = range(3, 1000) if effect > margin_sds else ()
    return next((n for n in tried if margin_pass_rate(n, n, margin_sds, effect) >= POWER), None)
