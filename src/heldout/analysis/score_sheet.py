"""Read a table of scores from elsewhere, as spreadsheets save it and trackers export it."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from io import StringIO
from itertools import chain, zip_longest
from pathlib import Path
from typing import NoReturn

from heldout.analysis.scores import Score, marks_for
from heldout.analysis.table import as_text
from heldout.errors import HeldoutError, count, some, suggest
from heldout.settings.base import parse_number
from heldout.settings.tables import SEPARATORS, cells_of, columns_named, folded, plain_title, read_table, sample_of
from heldout.settings.text_file import read_text
from heldout.specs.at import AT_KEYS
from heldout.specs.metrics import CHECKED
from heldout.study.axes import place_of, point_of
from heldout.study.comparisons import Cell
from heldout.study.loading import Study
from heldout.study.measures import task_metrics

_RUN_KEYS = ("round", *AT_KEYS, "checkpoint", "state", "capped", "collapsed")
_SETTING = re.compile(r"^\s*(params?|config|tags|attributes)[./:]", re.IGNORECASE)
_METRIC = re.compile(r"^\s*(metrics?|summary)[./:]", re.IGNORECASE)
MAX_BYTES = 50_000_000
_LARGEST = 1e120
# The states of a run that went to its end. A table may leave the state of such a run empty.
_SCORED = ("", "finished", "diverged", "completed", "complete", "done", "succeeded", "success", "ok")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014")

Slot = tuple[str | None, str]  # a key, with the test that it is for if that is one alone


class ScoreColumns:
    def __init__(self, study: Study, given: Mapping[str, str]) -> None:
        """`given` has the user's own name for some keys."""
        self.metrics = task_metrics()
        self.wanted: dict[str, set[str]] = {test: set() for test in study.tests}  # the scores that hypotheses use
        for cell in (cell for plan in study.plans.values() for one in plan.comparisons for cell in one.arm.cells):
            self.wanted[cell.test] |= {cell.metric} & self.metrics.keys()
        self.asked: set[str] = set().union(*self.wanted.values())
        self.main = {name: self.wanted[name] or {test.main_score} for name, test in study.tests.items()}
        self.varied = list({key: None for run in study.runs for key, _ in run.cell})
        self.keys = {plain_title(key): key for key in ("test", "arm", "seed", *self.metrics, *_RUN_KEYS, *self.varied)}
        self.given = {self._slot(key): name for key, name in given.items()}

    def _slot(self, key: str) -> Slot:
        test, _, score = key.rpartition("/")
        if name := self.keys.get(plain_title(key)):
            return None, name
        if test in self.main and score in self.metrics:
            return test, score
        if len(self.main.get(key, ())) == 1:
            return key, min(self.main[key])
        raise HeldoutError(f"--column: '{key}' is no key, and not TEST/held_out. {suggest(key, self.keys.values())}")

    def candidates(self, titles: Sequence[str]) -> dict[Slot, list[int]]:
        """The columns that could fill each slot."""
        found = defaultdict(list, {slot: columns_named(name, titles) for slot, name in self.given.items()})
        taken = {index for places in found.values() for index in places}
        slots = {index: self._slots_of(title) for index, title in enumerate(titles) if index not in taken}
        is_long = (None, "test") in self.given or any((None, "test") in of_title for of_title in slots.values())
        for index, of_title in slots.items():
            for test, key in of_title or ([] if is_long else self._bare(titles[index])):
                if (test, key) not in self.given and (test is None or (None, key) not in self.given):
                    found[test, key].append(index)
        return found

    def _slots_of(self, title: str) -> list[Slot]:
        is_setting, name = _SETTING.match(title), _METRIC.sub("", _SETTING.sub("", title))
        of_tests: list[Slot] = [
            (test, key)
            for test in self.main
            for key in self.metrics
            if folded(name) in (folded(test) + folded(key), folded(key) + folded(test))
        ]
        plain = (self.keys | {"status": "state"}).get(plain_title(name))
        slots = of_tests or ([(None, plain)] if plain else [])
        return [(test, key) for test, key in slots if not (is_setting and key in self.metrics)]

    def _bare(self, title: str) -> list[Slot]:
        """A column that bears a test's name alone holds the score that is asked of that test."""
        name = _METRIC.sub("", title, 1).strip()
        tests = [name] if name in self.main else [test for test in self.main if folded(test) == folded(name)]
        return [(test, key) for test in tests for key in sorted(self.main[test])]

    def absent(self, titles: Sequence[str]) -> list[str]:
        """What these columns lack, to be a header."""
        filled = {slot for slot, places in self.candidates(titles).items() if places}
        if len(self.main) == 1 or any(test for test, _ in filled):
            filled.add((None, "test"))
        lacking = [key for key in ("test", "arm", "seed") if (None, key) not in filled]
        wanted = [key for key in self.metrics if key in self.asked or not self.asked]
        if not any(key == "held_out" or key in wanted for _, key in filled):
            lacking.append(wanted[0])
        return lacking

    def refuse(self, path: Path, lines: list[str]) -> NoReturn:
        """Names what the line that is nearest to a header lacks."""
        rows = (cells_of(line, separator) for line in lines[:50] for separator in SEPARATORS)
        titles = min(rows, key=lambda row: (len(self.absent(row)), -len(row)), default=list[str]())
        if self.given:
            self.settled(titles, str(path))  # names a column that is not there
        if not (absent := self.absent(titles)):
            raise HeldoutError(f"{path}: a quote above its header is never closed. Check its quotes.")
        taken = {index for places in self.candidates(titles).values() for index in places}
        others = [title for index, title in enumerate(titles) if index not in taken and title.strip()]
        alike = [title for title in others if folded(absent[0]) in folded(title)] or others
        listed = f"Its other columns are {some((title[:40] for title in others), 20)}. " if others else ""
        raise HeldoutError(
            f"{path}: has no header with the column {', '.join(absent)}. It must be a CSV or TSV file with arm, seed, "
            f"and either test and a score or a column for each test. {listed}"
            f"Map another name with {option(absent[0], alike[0][:80] if len(alike) == 1 else 'NAME')}."
        )

    def settled(self, titles: Sequence[str], where: str) -> dict[Slot, list[int]]:
        """One column for each slot; a state may have several. A choice that could change a verdict is refused."""
        found = self.candidates(titles)
        if name := next((name for slot, name in self.given.items() if not found[slot]), None):
            raise HeldoutError(f"{where}: has no column '{name}', which --column names. {suggest(name, titles)}")
        # A tracker's `loss` is often the training loss, or a setting.
        idle = self.metrics.keys() - self.asked - {metric.name for metric in CHECKED}
        found = {slot: places for slot, places in found.items() if slot[1] not in idle}
        is_shared = (None, "test") in found or len(self.main) == 1  # else a score of no test's is not used
        for (test, key), places in found.items():
            rivals = [*places, *(found.get((None, key), []) if test and is_shared else [])]
            if len(rivals) > 1 and key != "state" and (test or is_shared or key not in self.metrics):
                choice = f"{test}/{key}" if len(rivals) == len(places) and test else key
                raise HeldoutError(
                    f"{where}: {some(titles[index] for index in rivals)} could each be {choice}. Keep one, or "
                    f"choose it, as in {option(choice, titles[rivals[0]])}."
                )
            other = next((slot for slot in found if slot != (test, key) and found[slot] == places), None)
            if other and test and (test, key) not in self.given:
                raise HeldoutError(
                    f"{where}: '{titles[places[0]]}' could be {test}/{key} or {'/'.join(filter(None, other))}. "
                    f"Say which, as in {option(f'{test}/{key}', titles[places[0]])}."
                )
        return {(test, key): at for (test, key), at in found.items() if test or is_shared or key not in self.metrics}


def option(key: str, name: str) -> str:
    return f"`--column {shlex.quote(f'{key}={name.strip()}')}`"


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
        self.rows: dict[tuple[object, ...], list[_Row]] = defaultdict(list)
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
            given = ((key, self._whole(line, key, cells[key])) for key in AT_KEYS if cells.get(key))
            at = tuple((key, value) for key, value in given if value != trained_at.get((arm, key)))
            self.rows[test, arm, self._whole(line, "seed", cells["seed"]), at].append(
                _Row(line, round_, cells.get("checkpoint", "").lower() or None, self._score(line, cells))
            )

    def lookup(self, cell: Cell) -> Score | None:
        listed = self.rows.get((cell.test, cell.arm, cell.seed, cell.at), [])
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
        return replace(rows[0].score, marks=rows[0].score.marks + marks_for(checkpoint=cell.checkpoint))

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
        given = {name: text for name in self.columns.metrics if (text := cells.get(name, "")).lower() not in _NO_VALUE}
        return Score(
            {name: self._value(line, name, text) for name, text in given.items()},
            "diverged" if cells.get("state", "").lower() == "diverged" else "finished",
            marks_for(capped=cells.get("capped", "").lower() == "true"),
            ("collapsed kit",) if cells.get("collapsed", "").lower() == "true" else (),
        )

    def _whole(self, line: int, column: str, text: str) -> int:
        if not (whole := re.fullmatch(r"'?(\d{1,10})([.,]0{1,2})?", text)):
            raise HeldoutError(f"{self.path}:{line}: {column} is '{text[:40]}'. Write it as plain digits.")
        return int(whole[1])

    def _value(self, line: int, column: str, text: str) -> float:
        """A share is at most 100%, so its comma can only be a decimal mark."""
        plain, cause = text.removeprefix("'"), f"{self.path}:{line}: {column} is '{text[:40]}'"
        value, metrics = parse_number(plain.replace(",", ".")), self.columns.metrics
        if not metrics[column].is_share:
            least = 0 if metrics[column].lower_is_better else -_LARGEST
            if value is None or not least <= value < _LARGEST or re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}|.*%", plain):
                raise HeldoutError(f"{cause}. Write it with a decimal point only.")
        elif value is None or not 0 <= value <= 1:
            asked = sorted(name for name in self.columns.asked if not metrics[name].is_share)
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
    shares = {name for name, metric in columns.metrics.items() if metric.is_share}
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
            is_percent = key in shares and "%" in titles[at] and row[at][-1:].isdigit()
            by_test[test][key] = f"{row[at]}%" if is_percent else row[at]
        shared = by_test.pop(None)
        if shared.get("state", "").lower() not in _SCORED:
            yield line, shared
            continue
        empty = [key for key in ("test", "arm", "seed") if shared.get(key) == ""]
        if len(empty) > 1 and not any(row[at] for (_, key), (at, *_) in places.items() if key in columns.metrics):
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
