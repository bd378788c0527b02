"""Read a table of scores from elsewhere, as spreadsheets save it and trackers export it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from io import StringIO
from itertools import chain, zip_longest
from pathlib import Path

from heldout.analysis.evaluation import Score
from heldout.analysis.score_columns import SCORES, ScoreColumns, option
from heldout.analysis.table import as_text
from heldout.errors import HeldoutError, count, some
from heldout.settings.base import parse_number
from heldout.settings.tables import folded, read_table, sample_of
from heldout.settings.text_file import read_text
from heldout.study.axes import place_of, point_of
from heldout.study.comparisons import Cell
from heldout.study.loading import Study
from heldout.study.measures import SHARES
from heldout.tasks.text import TEXT_METRICS

MAX_BYTES = 50_000_000
# The states of a run that went to its end. A table may leave the state of such a run empty.
_SCORED = ("", "finished", "diverged", "completed", "complete", "done", "succeeded", "success", "ok")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014")


@dataclass(frozen=True)
class _Row:
    line: int
    round: str | None
    checkpoint: str | None
    score: Score


class ScoreSheet:
    """Finds a planned run's score by its test, arm and seed, and by its round if the table has rounds."""

    def __init__(self, path: Path, study: Study, columns: Mapping[str, str] | None = None) -> None:
        """`columns` has the table's own name for some keys, such as held_out."""
        self.path, self.used, self.unfinished = path, set[int](), dict[int, str]()
        self.columns = ScoreColumns(study, columns or {})
        settings = study.settings
        self.names = {"test": _Names(settings.tests), "arm": _Names(settings.arms), "round": _Names(settings.rounds)}
        self.rows: dict[tuple[str, str, int, int | None, int | None], list[_Row]] = defaultdict(list)
        self.stated = {run.arm: run.checkpoint for run in study.runs}  # what a row with no checkpoint stands for
        self.runs_at = defaultdict(set)
        for run in (run for run in study.runs if not run.is_trial):
            self.runs_at[run.place, run.arm, run.seed].add(run.id)
        trained_at = {(name, k): v or 0 for name, arm in settings.arms.items() for k, v in arm.as_trained().items()}
        for line, cells in _records(path, self.columns, self.names["test"]):
            if cells.get("state", "").lower() not in _SCORED:
                self.unfinished[line] = cells["state"][:40]
                continue
            test, arm = self.names["test"].match(cells["test"]), self.names["arm"].match(cells["arm"])
            round_ = self.names["round"].match(cells["round"]) if cells.get("round") else None
            values = {key: text for key in self.columns.varied if (text := cells.get(key))}
            test = place_of(test, point_of(values))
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
        notes = [text] if unused else []
        scores = [row.score for rows in self.rows.values() for row in rows]
        for name in sorted(self.columns.asked):
            if scores and all(score.value(name) is None for score in scores):
                notes.append(f"{self.path}: no row gives {name}. If a column holds it, add {option(name, 'NAME')}.")
        if lines := self.unfinished:
            notes.append(
                f"{self.path}: no score is taken from {count(len(lines), 'row')} whose state is "
                f"{some(dict.fromkeys(lines.values()))}, on line {some(map(str, lines))}."
            )
        return notes

    def _score(self, line: int, cells: dict[str, str]) -> Score:
        given = {name: text for name in SCORES if (text := cells.get(name, "")).lower() not in _NO_VALUE}
        values = {name: self._value(line, name, text) for name, text in given.items()}
        return Score(
            held_out=values.pop("held_out", None),
            familiar=values.pop("familiar", None),
            metrics=values,
            diverged=cells.get("state", "").lower() == "diverged",
            collapsed=cells.get("collapsed", "").lower() == "true",
            capped=cells.get("capped", "").lower() == "true",
        )

    def _whole(self, line: int, column: str, text: str) -> int:
        if not (whole := re.fullmatch(r"'?(\d{1,10})([.,]0{1,2})?", text)):
            raise HeldoutError(f"{self.path}:{line}: {column} is '{text[:40]}'. Write it as plain digits.")
        return int(whole[1])

    def _value(self, line: int, column: str, text: str) -> float:
        """A share is at most 100%, so its comma can only be a decimal mark."""
        plain, cause = text.removeprefix("'"), f"{self.path}:{line}: {column} is '{text[:40]}'"
        value = parse_number(plain.replace(",", "."))
        if column in TEXT_METRICS:
            if value is None or not 0 <= value < 1e120 or re.fullmatch(r"\+?[1-9]\d{0,2},\d{3}|.*%", plain):
                raise HeldoutError(f"{cause}. Write it with a decimal point only.")
        elif value is None or not 0 <= value <= 1:
            asked = sorted(self.columns.asked.intersection(TEXT_METRICS))
            hints = "".join(f" If it is the {score}, add {option(score, column)}." for score in asked)
            raise HeldoutError(f"{cause}, which is not a share from 0 to 1. Write it like 0.56 or 56%.{hints}")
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


def _records(path: Path, columns: ScoreColumns, tests: _Names) -> Iterator[tuple[int, dict[str, str]]]:
    """The cells of each row that is not empty, by key, with its line. A row may give a record for each test."""
    text = read_text(path, MAX_BYTES)
    table = read_table(
        path, StringIO(text), lambda row: not columns.absent(row), lambda _, lines: columns.refuse(path, lines)
    )
    if table.header is None:
        columns.refuse(path, sample_of(StringIO(text)))
    header_line, titles, _ = table.head[table.header]
    places, header = columns.settled(titles, f"{path}:{header_line}"), [folded(title) for title in titles]
    own_tests = list(dict.fromkeys(test for test, _ in places if test))
    for line, raw, _ in chain(table.head[table.header :], table.rest):
        row = [_tidy(cell) for cell in raw]
        if not any(row) or [folded(cell) for cell in row] == header:
            continue
        has_unnamed = any(cell and not name for cell, name in zip_longest(row, header))
        if has_unnamed and (len(row) > len(header) or not header[-1]):
            raise HeldoutError(
                f"{path}:{line}: has more cells than the header has names. "
                "If a number has a decimal comma, put it in quotes or save with semicolons."
            )
        row += [""] * len(header)
        for index in places.get((None, "state"), ()):
            row[index] = unicodedata.normalize("NFKC", row[index]).removesuffix(".")
        by_test: dict[str | None, dict[str, str]] = defaultdict(dict)
        for (test, key), indices in places.items():
            at = max(indices, key=lambda index: (row[index].lower() not in _SCORED, row[index].lower() == "diverged"))
            is_percent = key in SHARES and "%" in titles[at] and row[at][-1:].isdigit()
            by_test[test][key] = f"{row[at]}%" if is_percent else row[at]
        shared = by_test.pop(None)
        if shared.get("state", "").lower() not in _SCORED:
            yield line, shared
            continue
        empty = [key for key in ("test", "arm", "seed") if shared.get(key) == ""]
        if len(empty) > 1 and not any(cells.get(key) for cells in (shared, *by_test.values()) for key in SCORES):
            continue  # a note below the table
        if empty:
            raise HeldoutError(f"{path}:{line}: {empty[0]} is empty. Fill it in, or remove the row.")
        if "test" in shared:
            yield line, shared | by_test.get(tests.match(shared["test"]), {})
        elif not own_tests:
            yield line, shared | {"test": next(iter(columns.main))}
        else:  # a run of one test leaves the other tests' columns empty
            filled = [
                test for test in own_tests if any(cell.lower() not in _NO_VALUE for cell in by_test[test].values())
            ]
            for test in filled or (own_tests if shared.get("state", "").lower() == "diverged" else ()):
                yield line, shared | by_test[test] | {"test": test}
