"""Find a study file and load it, checked and expanded."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from heldout.errors import HeldoutError, some, suggest
from heldout.settings.base import Mistake, digest
from heldout.settings.named_files import Surroundings, pins_of
from heldout.settings.text_file import typed_path
from heldout.settings.validation import validate
from heldout.settings.yaml_file import Document, read_yaml
from heldout.study.comparisons import Plan, resolve_hypotheses
from heldout.study.expansion import Expansion, round_order, rounds_before
from heldout.study.idle_settings import idle_settings
from heldout.study.runs import Run, RunSettings
from heldout.study.schema import StudySettings
from heldout.study.tuning import Tuning
from heldout.tasks.base import AnyData
from heldout.tasks.zero_shot import Benchmark

STUDIES = Path("config/studies")


@dataclass(frozen=True)
class Study:
    document: Document
    settings: StudySettings
    tests: dict[str, AnyData]  # resolved, by name and by each place that `vary` makes of it
    benchmarks: dict[str, Benchmark]
    round_order: list[str]
    runs: list[Run]
    plans: dict[str, Plan]
    pins: dict[str, Any]  # what it found in the files around it
    matched: dict[tuple[str, str], RunSettings] = field(default_factory=dict)  # by arm and recipe: the other arm
    tunings: dict[str, Tuning] = field(default_factory=dict)
    unchosen: list[Run] = field(default_factory=list)  # the runs as loaded, once `chosen` has replaced any

    def chosen(self, choices: Mapping[str, int]) -> "Study":
        """With each run that waited on one of these choices as it was chosen."""
        if not self.tunings:
            return self
        return replace(self, runs=[run.chosen(choices) for run in self.runs], unchosen=self.unchosen or self.runs)

    @cached_property
    def possible_runs(self) -> list[Run]:
        """All that may be trained, whatever is chosen. Those that surely are come first."""
        runs = self.unchosen or self.runs
        return [run for run in runs if not run.options] + [one for run in runs for one in run.options]

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def sha256(self) -> str:
        return digest([self.document.text, self.pins])

    def frozen(self, path: Path) -> dict[Path, bytes]:
        """The files of a copy at `path` that means the same, whatever becomes of the user's files."""
        pins = {pins_of(path): json.dumps(self.pins, indent=1).encode()} if self.pins else {}
        return pins | {path: self.document.text.encode()}

    def rounds_before(self, name: str) -> set[str]:
        return rounds_before(self.settings, name)

    @cached_property
    def axes(self) -> list[str]:
        """The keys under `vary` and `tune`, as first typed."""
        lines = (line for round_ in self.settings.rounds.values() for line in round_.runs)
        return list({key: None for line in lines for key in line.axes()})

    def data_sets(self) -> list[tuple[str, AnyData]]:
        """Each with its test's name. A test that no run uses counts as it is written."""
        used = {(run.test, run.data_id): run.settings.data for run in self.runs}
        own = {name: [data for (test, _), data in used.items() if test == name] for name in self.settings.tests}
        return [(name, data) for name, found in own.items() for data in found or [self.tests[name]]]

    def notes(self) -> list[str]:
        found = dict.fromkeys((name, note) for name, test in self.data_sets() for note in test.notes())
        notes = [self.document.error(("tests", name, "held_out"), f"note: {note}") for name, note in found]
        notes += [
            self.document.error(at, f"warning: {text}") for at, text in idle_settings(self.settings, self.possible_runs)
        ]
        return list(map(str, notes))


def load_study(name_or_file: str | Path) -> Study:
    """Load a file, or the study of that name in config/studies."""
    return study_from(read_yaml(_find(str(name_or_file))))


def study_from(document: Document) -> Study:
    settings = validate(StudySettings, document)
    try:
        order, expansion = round_order(settings), Expansion(settings, around := Surroundings(document.path))
        runs = expansion.runs()
        plans = resolve_hypotheses(settings, runs)
        tests = expansion.tests | {run.place: run.settings.data for run in reversed(runs) if not run.is_trial}
        found = around.found, expansion.matched, expansion.tunings
        return Study(document, settings, tests, expansion.benchmarks, order, runs, plans, *found)
    except Mistake as mistake:
        raise document.error(mistake.at, str(mistake)) from None


def _find(given: str) -> Path:
    for path in (typed_path(given), *(STUDIES / f"{given}{end}" for end in ("", ".yaml", ".yml"))):
        if path.is_file():
            return path
    names = [path.stem for path in sorted(STUDIES.glob("*.y*ml"))]
    hint = suggest(given, names) if names else "Give the path of a study file."
    raise HeldoutError(f"'{given}' is neither a file nor a study in {STUDIES}. {hint}")


def study_named(name: str, configured: Sequence[str]) -> Study | None:
    """By the name inside its file: among those given, or else in config/studies or the working folder."""
    nearby = (str(path) for folder in (STUDIES, Path()) for path in sorted(folder.glob("*.y*ml")))
    for files in (configured, nearby):
        if len(found := {_find(file).resolve(): file for file in files if _name_in(file) == name}) > 1:
            raise HeldoutError(f"{some(found.values())} all define '{name}'. Choose one with --config study=FILE.")
        for file in found.values():
            return load_study(file)
    return None


def _name_in(file: str) -> Any:
    """A file that cannot be read goes by its own name, so that its mistake is reported."""
    try:
        content = read_yaml(_find(file)).root.value
    except HeldoutError:
        return Path(file).stem
    return content.get("name") if isinstance(content, dict) and "rounds" in content else None
