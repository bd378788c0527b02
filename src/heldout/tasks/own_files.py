"""The user's own examples, as people save them. Tokens are what spaces separate, and stay as written."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from heldout.errors import HeldoutError, count, some
from heldout.settings.base import Mistake, Number
from heldout.settings.named_files import AnySource, Surroundings
from heldout.settings.text_file import delimited_rows, json_lines, plain_title, read_text
from heldout.tasks.base import Supply, Task, with_train_files
from heldout.tasks.examples import END, SEEN, SEPARATOR, Examples, set_familiar_aside

MAX_BYTES = 500_000_000
MAX_TOKENS = 8192  # in one example
_NAMES = (
    ("input", "inputs", "source", "src", "in", "command", "commands", "sentence", "question", "prompt"),
    ("target", "targets", "output", "outputs", "tgt", "out", "actions", "answer", "logicalform", "completion"),
    ("category", "case", "type", "group"),
)
_SAMPLE_ROWS = 200
_QUOTED = re.compile(r'"(?! .* "$)([^"]|"")*"')

Row = tuple[int, list[str]]


class Files(Task):
    """TSV, CSV or JSONL files of inputs and targets, or files in SCAN's or COGS's format."""

    is_read_first = True

    kind: Literal["files"]
    examples: AnySource
    """The file to train on. The key `train` may name it too."""
    held_out: AnySource
    familiar: AnySource | None = None
    familiar_share: Annotated[float, Field(ge=0, le=0.5), Number] = 0.05
    """Without a familiar file, this share of train is set aside."""
    header: bool | None = None
    """Whether the first row names the columns; by default, if it has names such as input and target."""
    separator: Literal["tab", ",", ";", "|"] | None = None
    """By default, the one that gives every row the same number of cells."""

    @model_validator(mode="before")
    @classmethod
    def _train_file(cls, given: Any) -> Any:
        return with_train_files(given, "examples")

    @property
    def has_familiar(self) -> bool:
        return bool(self.familiar or self.familiar_share)

    def resolved(self, around: Surroundings | None = None) -> Self:
        assert around
        given = {key: file for key in ("examples", "held_out", "familiar") if (file := getattr(self, key))}
        for key in (key for key, file in given.items() if file.hub):
            raise Mistake("must be a local file. Download it first.", key)
        keys = {"examples": "train"}  # as most people write it
        return super().resolved().model_copy(update={k: around.file(f, keys.get(k, k), k) for k, f in given.items()})

    def sets(self, supply: Supply) -> dict[str, Examples]:
        given = {"train": self.examples, "familiar": self.familiar, "held_out": self.held_out}
        return self.read({name: supply.files(file)[0] for name, file in given.items() if file})

    def read(self, paths: dict[str, Path]) -> dict[str, Examples]:
        sets = {name: read_file(path, self, "all" if name == "held_out" else SEEN) for name, path in paths.items()}
        if "familiar" not in sets:
            sets["train"], sets["familiar"] = set_familiar_aside(sets["train"], self.familiar_share, self.data_seed)
        return sets

    def remarks(self, sets: dict[str, Examples]) -> list[str]:
        train, found = set(sets["train"].inputs), []
        if both := [given for given in sets["held_out"].inputs if given in train]:
            shown = some((f"'{given[:60]}'" for given in dict.fromkeys(both)), 3)
            total = count(len(sets["held_out"]), "held-out example")
            found = [f"{len(both):,} of {total} also occur in train: {shown}."]
        too_few = (
            "train has too few distinct inputs to set any aside, so there is no familiar score. Give a familiar file."
        )
        return found + [too_few] * (self.has_familiar and not sets["familiar"])


def read_file(path: Path, settings: Files, category: str) -> Examples:
    text = read_text(path, MAX_BYTES).replace("\ufeff", "").replace("\u200b", "")
    first = text.lstrip()[:200]
    if settings.separator is None and re.match(r'\{\s*"', first):
        rows = _json_rows(path, text)
    elif settings.separator is None and first.startswith("IN:"):
        rows = _scan_rows(path, text)
    else:
        rows = _table_rows(path, text, settings)
    examples = Examples.of(_tidied(path, line, cells, category) for line, cells in rows)
    if not examples:
        raise HeldoutError(f"{path}: has no examples.")
    return examples


def _tidied(path: Path, line: int, cells: list[str], category: str) -> tuple[str, str, str]:
    given, target, named = (cell.split() for cell in [*cells, ""][:3])
    problems = {
        "its input is empty. Fill it in, or remove the row": not given,
        "its target is empty. Fill it in, or remove the row": not target,
        f"{SEPARATOR} and {END} are heldout's own tokens. Rename them": {SEPARATOR, END} & {*given, *target},
        f"it is past the limit of {MAX_TOKENS:,} tokens": len(given) + len(target) > MAX_TOKENS,
    }
    for problem in (problem for problem, applies in problems.items() if applies):
        raise HeldoutError(f"{path}:{line}: {problem}.")
    return " ".join(given), " ".join(target), " ".join(named) or category


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _scan_rows(path: Path, text: str) -> Iterator[Row]:
    for number, line in _lines(text):
        given, marker, target = line.strip().partition("OUT:")
        if not marker or not given.startswith("IN:"):
            raise HeldoutError(f"{path}:{number}: is not of the form 'IN: ... OUT: ...', as the first line is.")
        yield number, [given.removeprefix("IN:"), target]


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for number, row in json_lines(text.split("\n"), parse_int=str, parse_float=str):
        try:
            values = [value or "" for value in row.values()]
            cells = [values[index] for index in _columns(list(row), f"{path}:{number}") or [len(values)]]
            yield number, [cell if isinstance(cell, str) else " ".join(cell) for cell in cells]
        except (ValueError, TypeError, AttributeError, IndexError):
            raise HeldoutError(f'{path}:{number}: is not an object like {{"input": "a b", "target": "c"}}.') from None


def _columns(titles: list[str], where: str | None = None) -> list[int] | None:
    """Where the input, the target and any category are, if these are a header's titles.

    With `where`, a choice between two titles is refused, unless one is the role's own name.
    """
    plain = [plain_title(title) for title in titles]
    found = [[plain.index(name) for name in names if name in plain] for names in _NAMES]
    if not all(found[:2]):
        return None
    for (role, *_), places in zip(_NAMES[:2], found, strict=False):
        if where and len(places) > 1 and role not in plain:
            raise HeldoutError(
                f"{where}: {some(titles[i] for i in places)} could each be the {role}. Name one '{role}'."
            )
    return [places[0] for places in found if places]


def _tab_rows(text: str) -> Iterator[Row]:
    """Quotes are often plain tokens here, so only a cell wholly in quotes loses them."""
    for number, line in _lines(text):
        cells = (cell.strip() for cell in line.split("\t"))
        yield number, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _separator(path: Path, text: str) -> str:
    sample = [line for _, line in _lines(text[:200_000])][:_SAMPLE_ROWS]
    if 2 * sum("\t" in line.strip() for line in sample) >= len(sample):
        return "\t"
    fitting = []
    for separator in ",;|":
        rows = [next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)) for line in sample]
        if any(_columns(row) for row in rows[:10]):
            return separator
        if (usual := Counter(map(len, rows)).most_common(1)[0])[0] > 1 and 2 * usual[1] > len(rows):
            fitting.append(separator)
    if len(fitting) != 1:
        doubt = f"both {' and '.join(fitting)} could part" if fitting else "no tab, comma or semicolon parts"
        why = f"{doubt} its columns"
        raise HeldoutError(f"{path}: {why}. Give each row an input and a target, and set the test's separator.")
    return fitting[0]


def _table_rows(path: Path, text: str, settings: Files) -> Iterator[Row]:
    separator = {"tab": "\t", None: ""}.get(settings.separator, settings.separator) or _separator(path, text)
    split = _tab_rows(text) if separator == "\t" else delimited_rows(path, text, separator, strict=True)
    rows = [(line, row) for line, row in split if _width(row)]
    headers = (index for index, (_, row) in enumerate(rows[:10]) if _columns(row))
    at = None if settings.header is False else next(headers, None)
    if at is not None and all(_width(row) < 2 for _, row in rows[:at]):  # titles may stand above a header
        header, rows = rows[at][1], rows[at + 1 :]
        columns, width = _columns(header, str(path)) or [], _width(header)
    elif at is not None:
        raise HeldoutError(
            f"{path}:{rows[at][0]}: looks like a header, but the rows above it are no titles. Remove them."
        )
    else:
        header, rows = [], rows[bool(settings.header) :]
        columns = list(range(width := _unnamed_width(path, rows, settings, separator)))
    for line, row in rows:
        if _width(row) > width:
            raise HeldoutError(
                f"{path}:{line}: has {_width(row)} cells, not {width}. Quote a cell that holds the separator."
            )
        if row != header:
            yield line, [row[index] if index < len(row) else "" for index in columns]


def _unnamed_width(path: Path, rows: list[Row], settings: Files, separator: str) -> int:
    """Without known titles, columns go by their order. Whatever makes that doubtful is refused."""
    widths = Counter(_width(row) for _, row in rows)
    width = max(2, widths.most_common(1)[0][0]) if rows else 2
    firsts = [row[0].strip() for _, row in rows]
    is_numbered = all(cell.isdigit() for cell in firsts[1:]) and len(set(firsts)) == len(firsts)
    if width > 3 or (width == 3 and is_numbered):
        raise HeldoutError(
            f"{path}: it is unclear what its {width} columns are. Name two input and target in a header."
        )
    if separator != "\t" and width == 3 and widths[2]:
        line = next(line for line, row in rows if _width(row) == 2)
        raise HeldoutError(f"{path}:{line}: has 2 cells, and other rows 3. Quote a cell that holds the separator.")
    if settings.header is None and len(rows) > 4:
        (line, first), later = rows[0], {token for _, row in rows[1:] for cell in row[:2] for token in cell.split()}
        if all(len(cell.split()) == 1 and cell.strip() not in later for cell in first[:2]) and _width(first) > 1:
            raise HeldoutError(
                f"{path}:{line}: could be a header or an example. Set the test's header to true or false."
            )
    return width


def _width(row: list[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)
