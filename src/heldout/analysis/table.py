"""A table of plain values, and its CSV form."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

Value = str | int | float | bool | None


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Value]]

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(csv_text, row) for row in (self.columns, *self.rows))
        return text.getvalue()


def csv_text(value: Value) -> str:
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isnan(value):
        return "unknown"  # a blank would be summed as 0
    return "" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def as_text(label: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label
