"""What every statistic and every decision rule answers for itself. Effects are in standard deviations between seeds."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from heldout.settings.kinds import Kind

Values = Sequence[float]

TOLERANCE = 1e-12  # so that rounding in the last digit never decides a tie
POWER = 0.8


class Statistic(Kind):
    fewest_seeds: ClassVar[int] = 2

    def figures(self, a: Values, b: Values) -> dict[str, Any]:
        """By name. `a` is the arm's scores, and `b` the other side's."""
        return {}


class DecisionRule(Statistic):
    """A `family` is all the comparisons of one hypothesis."""

    def margin(self, a: Values, b: Values, min_effect: float) -> float:
        """What is shown beside the difference."""
        return min_effect

    def wins(self, found: Mapping[str, Any], min_effect: float, family: int) -> bool | None:
        """From a comparison's figures, as verdicts.json has them. None if these seeds have too little power.

        The figures of a kind from another package are under "statistics".
        """
        raise NotImplementedError

    def words(self) -> str:
        """They follow "A beats B"."""
        return f"by the {self.kind} rule"

    def pass_rate(self, n: int, m: int, effect: float, family: int) -> float | None:
        """Of one comparison, with normal scores. With no effect, it is the false-positive rate."""
        return None

    def two_mode_rate(self, n: int, m: int) -> float | None:
        """False positives when seeds land either high or low, if that differs."""
        return None

    def seeds_needed(self, effect: float, family: int) -> int | None:
        """For 80% power."""
        return None
