"""The grid world's steps, and how many programs they make."""

from collections import Counter
from collections.abc import Callable, Collection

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
