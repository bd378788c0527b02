"""Read a table of scores from elsewhere, as spreadsheets save it."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import zip_longest
from pathlib import Path

from heldout.analysis.evaluation import Score
from heldout.analysis.table import as_text
from heldout.errors import HeldoutError, count, some
from heldout.settings.text_file import delimited_rows, plain_title, read_text
from heldout.study.comparisons import Cell
from heldout.study.loading import Study
from heldout.tasks.text import TEXT_METRICS

MAX_BYTES = 50_000_000
_NEEDED = ("test", "arm", "seed", "heldout")
_OPTIONAL = ("familiar", "round", "refine", "passes", *TEXT_METRICS, "checkpoint", "state", "capped", "collapsed")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014")
_TITLE_ROWS = 50


@dataclass(frozen=True)
class _Row:
    line: int
    round: str | None
    checkpoint: str | None
    score: Score


class ScoreSheet:
    """Finds a planned run's score by its test, arm and seed, and by its round if the table has rounds."""

    def __init__(self, path: Path, study: Study) -> None:
        self.path, self.used = path, set[int]()
        settings = study.settings
        self.names = {"test": _Names(settings.tests), "arm": _Names(settings.arms), "round": _Names(settings.rounds)}
        self.rows: dict[tuple[str, str, int, int | None, int | None], list[_Row]] = defaultdict(list)
        self.stated = {run.arm: run.checkpoint for run in study.runs}  # what a row with no checkpoint stands for
        self.runs_at = defaultdict(set)
        for run in study.runs:
            self.runs_at[run.test, run.arm, run.seed].add(run.id)
        trained_at = {(name, k): v or 0 for name, arm in settings.arms.items() for k, v in arm.as_trained().items()}
        for line, cells in _records(path):
            test, arm = self.names["test"].match(cells["test"]), self.names["arm"].match(cells["arm"])
            round_ = self.names["round"].match(cells["round"]) if cells.get("round") else None
            at = {key: self._whole(line, key, cells[key]) if cells.get(key) else None for key in ("refine", "passes")}
            refine, passes = (None if value == trained_at.get((arm, key)) else value for key, value in at.items())
            self.rows[test, arm, self._whole(line, "seed", cells["seed"]), refine, passes].append(
                _Row(line, round_, cells.get("checkpoint", "").lower() or None, self._score(line, cells))
            )

    def lookup(self, cell: Cell) -> Score | None:
        listed = self.rows.get((cell.test, cell.arm, cell.seed, cell.refine, cell.passes), [])
        rows = [row for row in listed if row.round in (None, cell.round) and row.checkpoint in (None, cell.checkpoint)]
        which = f"{cell.test} / {cell.arm} / seed {cell.seed}"
        if any(row.score != rows[0].score for row in rows):
            raise HeldoutError(
                f"{self.path}: lines {some(str(row.line) for row in rows)} give different scores for {which}. "
                "Keep one, or tell them apart with a round column."
            )
        if rows and rows[0].round is None and len(self.runs_at[cell.test, cell.arm, cell.seed]) > 1:
            raise HeldoutError(f"{self.path}:{rows[0].line}: several rounds have a run {which}. Add a round column.")
        self.used.update(row.line for row in rows)
        if not rows or cell.benchmark or (rows[0].checkpoint or self.stated.get(cell.arm)) != cell.checkpoint:
            return None
        return replace(rows[0].score, checkpoint=cell.checkpoint)

    def notes(self) -> list[str]:
        unused = sorted({row.line for rows in self.rows.values() for row in rows} - self.used)
        text = f"{self.path}: no hypothesis uses {count(len(unused), 'row')}, on line {some(map(str, unused))}."
        return [text] if unused else []

    def _score(self, line: int, cells: dict[str, str]) -> Score:
        return Score(
            held_out=self._share(line, "held_out", cells["heldout"]),
            familiar=self._share(line, "familiar", cells.get("familiar", "")),
            metrics={
                name: self._size(line, name, text)
                for name in TEXT_METRICS
                if (text := cells.get(name, "")).lower() not in _NO_VALUE
            },
            diverged=cells.get("state", "").lower() == "diverged",
            collapsed=cells.get("collapsed", "").lower() == "true",
            capped=cells.get("capped", "").lower() == "true",
        )

    def _size(self, line: int, column: str, text: str) -> float:
        may_be_thousands = re.fullmatch(r"[1-9]\d{0,2},\d{3}", text)
        if may_be_thousands or not re.fullmatch(r"\d{1,20}([.,]\d{1,40})?([eE][+-]?\d{1,2})?", text):
            raise HeldoutError(f"{self.path}:{line}: {column} is '{text[:40]}'. Write it with a decimal point only.")
        return float(text.replace(",", "."))

    def _whole(self, line: int, column: str, text: str) -> int:
        if not (whole := re.fullmatch(r"'?(\d{1,10})([.,]0{1,2})?", text)):
            raise HeldoutError(f"{self.path}:{line}: {column} is '{text[:40]}'. Write it as plain digits.")
        return int(whole[1])

    def _share(self, line: int, column: str, text: str) -> float | None:
        if text.lower() in _NO_VALUE:
            return None
        # A score is at most 100%, so a comma can only be a decimal mark.
        number = re.fullmatch(r"'?\+?((?:\d{1,9}[.,]?\d{0,40}|[.,]\d{1,40})(?:[eE][+-]?\d{1,3})?) ?(%?)", text)
        value = Decimal(number[1].replace(",", ".")) / (100 if number[2] else 1) if number else None
        if value is None or value > 1:
            raise HeldoutError(
                f"{self.path}:{line}: {column} is '{text[:40]}', which is not a share from 0 to 1. "
                "Write it like 0.56 or 56%."
            )
        return float(value)


class _Names:
    """The study's own spelling of a label, whatever its case or a spreadsheet's guarding apostrophe."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.exact = {form: label for label in labels for form in (_tidy(as_text(label)), _tidy(label))}
        self.folded = defaultdict(set)
        for form, label in self.exact.items():
            self.folded[form.casefold()].add(label)

    def match(self, text: str) -> str:
        alike = self.folded.get(text.casefold(), set())
        return self.exact.get(text) or (next(iter(alike)) if len(alike) == 1 else text)


def _tidy(text: str) -> str:
    return " ".join(text.replace("\u200b", "").split())


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its line, by column name."""
    text = read_text(path, MAX_BYTES)
    delimiter, header_line, titles = _find_header(path, text)
    header = [plain_title(title) for title in titles]
    percent = {plain_title(title) for title in titles if "%" in title} & {"heldout", "familiar"}
    for name in (*_NEEDED, *_OPTIONAL):
        if header.count(name) > 1:
            raise HeldoutError(f"{path}:{header_line}: two columns are named {name}. Keep one.")
    for line, raw in delimited_rows(path, text, delimiter):
        row = [_tidy(cell) for cell in raw]
        if line <= header_line or not any(row) or [plain_title(cell) for cell in row] == header:
            continue
        has_unnamed = any(cell and not name for cell, name in zip_longest(row, header))
        if has_unnamed and (len(row) > len(header) or not header[-1]):
            raise HeldoutError(
                f"{path}:{line}: has more cells than the header has names. "
                "If a number has a decimal comma, put it in quotes or save with semicolons."
            )
        cells = dict(zip(header, row + [""] * len(header), strict=False))
        cells |= {name: f"{cells[name]}%" for name in percent if cells[name][-1:].isdigit()}
        if empty := [name for name in _NEEDED[:3] if not cells[name]]:
            if len(empty) > 1 and not cells["heldout"]:
                continue  # a note below the table
            raise HeldoutError(f"{path}:{line}: {empty[0]} is empty. Fill it in, or remove the row.")
        yield line, cells


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    nearest = list(_NEEDED)
    for number, line in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            absent = [name for name in _NEEDED if name not in map(plain_title, header)]
            if not absent:
                return delimiter, number, header
            nearest = min(nearest, absent, key=len)
    raise HeldoutError(
        f"{path}: has no header with the column {', '.join(nearest).replace('heldout', 'held_out')}. "
        "It must be a CSV or TSV file with test, arm, seed and held_out, and optionally familiar and round."
    )
