"""What each column of a score table holds, under the names that people, W&B and MLflow give them."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from heldout.errors import HeldoutError, some, suggest
from heldout.settings.tables import SEPARATORS, cells_of, columns_named, folded, plain_title
from heldout.study.loading import Study
from heldout.tasks.base import LABEL_SCORES
from heldout.tasks.text import TEXT_METRICS

SCORES = ("held_out", "familiar", *LABEL_SCORES, *TEXT_METRICS)
KEYS = ("test", "arm", "seed", *SCORES, "round", "refine", "passes", "checkpoint", "state", "capped", "collapsed")
_PLAIN = {plain_title(key): key for key in KEYS}
_SETTING = re.compile(r"^\s*(params?|config|tags|attributes)[./:]", re.IGNORECASE)
_METRIC = re.compile(r"^\s*(metrics?|summary)[./:]", re.IGNORECASE)

Slot = tuple[str | None, str]  # a key, with the test that it is for if that is one alone


class ScoreColumns:
    def __init__(self, study: Study, given: Mapping[str, str]) -> None:
        """`given` has the user's own name for some keys."""
        self.wanted: dict[str, set[str]] = {test: set() for test in study.tests}  # the scores that hypotheses use
        for cell in (cell for plan in study.plans.values() for one in plan.comparisons for cell in one.arm.cells):
            self.wanted[cell.test] |= {cell.metric} & set(SCORES)
        self.asked: set[str] = set().union(*self.wanted.values())
        self.main = {name: self.wanted[name] or {test.main_score} for name, test in study.tests.items()}
        self.varied = list({key: None for run in study.runs for key, _ in run.cell})
        self.keys = _PLAIN | {plain_title(key): key for key in self.varied}
        self.given = {self._slot(key): name for key, name in given.items()}

    def _slot(self, key: str) -> Slot:
        test, _, score = key.rpartition("/")
        if name := self.keys.get(plain_title(key)):
            return None, name
        if test in self.main and score in SCORES:
            return test, score
        if len(self.main.get(key, ())) == 1:
            return key, min(self.main[key])
        raise HeldoutError(f"--column: '{key}' is no key, and not TEST/held_out. {suggest(key, KEYS)}")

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
            for key in SCORES
            if folded(name) in (folded(test) + folded(key), folded(key) + folded(test))
        ]
        plain = (self.keys | {"status": "state"}).get(plain_title(name))
        return [
            slot for slot in of_tests or ([(None, plain)] if plain else []) if not (is_setting and slot[1] in SCORES)
        ]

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
        lacking, wanted = [key for key in ("test", "arm", "seed") if (None, key) not in filled], self.asked or SCORES
        if not any(key == "held_out" or key in wanted for _, key in filled):
            lacking.append(min(wanted, key=SCORES.index))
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
        idle = set(TEXT_METRICS) - self.asked  # a tracker's `loss` is often the training loss, or a setting
        found = {slot: places for slot, places in found.items() if slot[1] not in idle}
        is_shared = (None, "test") in found or len(self.main) == 1  # else a score of no test's is not used
        for (test, key), places in found.items():
            rivals = [*places, *(found.get((None, key), []) if test and is_shared else [])]
            if len(rivals) > 1 and key != "state" and (test or is_shared or key not in SCORES):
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
        return {(test, key): at for (test, key), at in found.items() if test or is_shared or key not in SCORES}


def option(key: str, name: str) -> str:
    return f"`--column {shlex.quote(f'{key}={name.strip()}')}`"
