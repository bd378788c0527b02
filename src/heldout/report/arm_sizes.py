"""What the terminal says of the arms' sizes before training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_ESTIMATE = "~ The vocabulary and lengths are estimates until the data is made, and so is a front end of your own."
_OWN_CODE = {
    "counted": ("*", "* Your code's FLOPs are taken as 6 a parameter and token. Training counts them on a sample."),
    "left out": ("+", "+ Your own code is left out. `heldout check` builds and counts it."),
}


@dataclass(frozen=True)
class ArmSize:
    """On one test."""

    arm: str
    test: str
    parameters: int | None
    flops: float | None
    is_estimate: bool = False
    own_code: str = ""  # counted, or left out
    matching: str = ""


def size_lines(sizes: Sequence[ArmSize]) -> list[str]:
    """A line for each arm, with ranges over its tests and lines."""
    arms: dict[str, list[ArmSize]] = defaultdict(list)
    for size in sizes:
        arms[size.arm].append(size)
    rows = [("Arm", "Parameters", "Training FLOPs a run", ""), *(_row(arm, own) for arm, own in arms.items())]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}  {d}".rstrip() for a, b, c, d in rows]
    notes = [_ESTIMATE] * any(size.is_estimate for size in sizes)
    notes += [note for code, (_, note) in _OWN_CODE.items() if any(size.own_code == code for size in sizes)]
    return [*lines, *notes] if sizes else []


def _row(arm: str, sizes: list[ArmSize]) -> tuple[str, str, str, str]:
    if not (parameters := [size.parameters for size in sizes if size.parameters]):
        return arm, "unknown", "unknown", ""
    about = "~" * any(size.is_estimate for size in sizes)
    mark = "".join(sorted({_OWN_CODE[size.own_code][0] for size in sizes if size.own_code}))
    flops = _span([size.flops or 0 for size in sizes], "{:.2e}".format)
    tests = {size.matching: size.test for size in sizes if size.matching}
    matching = "; ".join(text + f" on {test}" * (len(tests) > 1) for text, test in tests.items())
    return arm, about + _span(parameters, "{:,}".format) + "+" * ("+" in mark), about + flops + mark, matching


def _span(values: Sequence[float], shown: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([shown(min(values)), shown(max(values))]))
