"""The grid world: its steps, how many programs they make, and the drawing of programs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from heldout.errors import HeldoutError
from heldout.tasks.examples import SEEN

SIDE = 7
POINTS = tuple((x, y) for x in range(SIDE) for y in range(SIDE))

_EFFECTS: dict[str, Callable[[int, int, int], tuple[int, int]]] = {
    "right": lambda x, y, k: (x + k, y),
    "left": lambda x, y, k: (x - k, y),
    "up": lambda x, y, k: (x, y + k),
    "down": lambda x, y, k: (x, y - k),
    "scale": lambda x, y, k: (k * x, k * y),
    "rotate": lambda x, y, k: (6 - y, x),
    "flip": lambda x, y, k: (6 - x, y),
}
OPERATIONS = tuple(_EFFECTS)
SHIFTS = tuple(f"{operation} {k}" for operation in OPERATIONS[:4] for k in range(1, SIDE))
ROLES = (*SHIFTS, *(f"scale {k}" for k in range(2, SIDE)))
STEPS = (*ROLES, "rotate", "flip")
OPERATION_OF = {step: step.split()[0] for step in STEPS}
PAIRS = tuple(f"{first}-{second}" for first in OPERATIONS for second in OPERATIONS)


def _landings(step: str) -> tuple[int, ...]:
    operation, _, argument = step.partition(" ")
    moved = (_EFFECTS[operation](x, y, int(argument or 0)) for x, y in POINTS)
    return tuple(x % SIDE * SIDE + y % SIDE for x, y in moved)


# For each step, the index of the point that each point lands on.
LANDINGS = {step: _landings(step) for step in STEPS}
# `left 4` moves points as `right 3` does. A map goes by the first of its spellings.
MAP_OF = {step: next(other for other in STEPS if LANDINGS[other] == LANDINGS[step]) for step in STEPS}
MAPS = tuple(dict.fromkeys(MAP_OF.values()))


def combination(before: str | None, step: str, held_out: Collection[str]) -> str | None:
    """The held-out role or pair that `step` makes when it follows the operation `before`."""
    return next((name for name in (step, f"{before}-{OPERATION_OF[step]}") if name in held_out), None)


def count_programs(held_out: Collection[str], max_steps: int, combinations: int) -> list[int]:
    """For lengths 1 to `max_steps`, the programs that hold exactly that many held-out combinations."""
    ways: Counter[tuple[str | None, int]] = Counter({(None, 0): len(POINTS)})
    counts = []
    for _ in range(max_steps):
        longer: Counter[tuple[str | None, int]] = Counter()
        for (before, found), number in ways.items():
            for step in STEPS:
                now = found + (combination(before, step, held_out) is not None)
                if now <= combinations:
                    longer[OPERATION_OF[step], now] += number
        ways = longer
        counts.append(sum(number for (_, found), number in ways.items() if found == combinations))
    return counts


Indices = NDArray[np.int64]
Row = tuple[str, str, str]

POINT_TEXT = [f"{x} {y}" for x, y in POINTS]
LANDING = np.array([LANDINGS[step] for step in STEPS])  # [step, point]
_OPERATION = np.array([OPERATIONS.index(OPERATION_OF[step]) for step in STEPS])
# An operation is drawn uniformly, then its argument.
STEP_CHANCE = 1 / len(OPERATIONS) / np.bincount(_OPERATION)[_OPERATION]

_LISTED_UP_TO = 3  # lengths with so few programs that they may run out are listed whole
_MOST_DRAWS = 200_000_000
_CHUNK = 100_000


def written(starts: Indices, steps: Indices, words: Sequence[str]) -> list[str]:
    programs = zip(starts.tolist(), steps.tolist(), strict=True)
    return [" ".join([POINT_TEXT[start], *[words[step] for step in row]]) for start, row in programs]


def answers(starts: Indices, steps: Indices, form: str) -> list[str]:
    """The target of each program. `starts` is [programs] and `steps` [programs, length]."""
    points, landed = starts, []
    for column in steps.T:
        points = LANDING[column, points]
        landed.append(points)
    shown = np.stack(landed if form == "steps" else landed[-1:], axis=1)
    return [" ".join([POINT_TEXT[point] for point in row]) for row in shown.tolist()]


class Programs:
    """Draws distinct programs that hold `found` of the held-out combinations."""

    def __init__(self, names: Sequence[str], found: int, random: np.random.RandomState) -> None:
        self.categories, self.found, self.random = [SEEN, *names], found, random
        made = [[combination(before, step, names) or SEEN for step in STEPS] for before in (*OPERATIONS, None)]
        self.made = np.array([[self.categories.index(name) for name in row] for row in made])

    def rows(self, length: int, count: int, form: str) -> Iterator[Row]:
        codes = (self._from_list if length <= _LISTED_UP_TO else self._from_draws)(length, count)
        for begin in range(0, count, _CHUNK):
            sequences, starts = np.divmod(codes[begin : begin + _CHUNK], len(POINTS))
            steps = _decode(sequences, length)
            categories = (self.categories[index] for index in self._marks(steps).max(axis=1).tolist())
            yield from zip(written(starts, steps, STEPS), answers(starts, steps, form), categories, strict=True)

    def _marks(self, steps: Indices) -> Indices:
        """[programs, length]: the category that each step makes, or 0."""
        before = np.roll(_OPERATION[steps], 1, axis=1)
        before[:, 0] = len(OPERATIONS)
        marks: Indices = self.made[before, steps]
        return marks

    def _from_list(self, length: int, count: int) -> Indices:
        steps = _decode(np.arange(len(STEPS) ** length), length)
        sequences = np.flatnonzero(np.count_nonzero(self._marks(steps), axis=1) == self.found)
        chances = STEP_CHANCE[steps[sequences]].prod(axis=1, keepdims=True)
        # Taking the earliest of exponential waiting times is drawing without replacement.
        waits = self.random.standard_exponential((len(sequences), len(POINTS))) / chances
        rows, starts = np.divmod(np.argsort(waits, axis=None, kind="stable")[:count], len(POINTS))
        codes: Indices = sequences[rows] * len(POINTS) + starts
        return codes

    def _from_draws(self, length: int, count: int) -> Indices:
        codes: dict[int, None] = {}
        size = min(_CHUNK, 1000 + 4 * count)
        for _ in range(_MOST_DRAWS // size):
            steps = self.random.choice(len(STEPS), (size, length), p=STEP_CHANCE)
            steps = steps[np.count_nonzero(self._marks(steps), axis=1) == self.found]
            starts = self.random.randint(len(POINTS), size=len(steps))
            codes.update(dict.fromkeys((steps @ len(STEPS) ** np.arange(length) * len(POINTS) + starts).tolist()))
            if len(codes) >= count:
                return np.fromiter(codes, np.int64, count)
        raise HeldoutError(
            f"Programs of {length} steps that fit this choice are too rare to draw {count:,} of them. "
            "Hold out fewer combinations, or lower max_steps."
        )


def _decode(sequences: Indices, length: int) -> Indices:
    return sequences[:, None] // len(STEPS) ** np.arange(length) % len(STEPS)
