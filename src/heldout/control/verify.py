"""`heldout verify`: recompute everything from the raw records, and name each difference."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from heldout.analysis import exports
from heldout.analysis.cost import UNKNOWN
from heldout.analysis.evaluation import Evaluator
from heldout.analysis.study import Analysis
from heldout.analysis.tunings import doubts
from heldout.control.study_edits import edit_since_tables
from heldout.data.datasets import DataSet
from heldout.store.files import file_sha256
from heldout.store.layout import Store
from heldout.store.packs import Accounting, Pack, pack_folders
from heldout.store.results import WEIGHTS, Evaluation, Result
from heldout.store.states import Survey
from heldout.study.loading import Study

_LINES_SHOWN = 5
_LATER_KEYS = {
    *("evidence", "because", "paired", "chance", "interval", "interval_90", "p_adjusted", "reruns"),
    *("planned_seeds", "equivalent_within", "looks", "study_commit", "one_draw"),
}


def differences(store: Store, study: Study, mirror: str | None) -> tuple[list[str], int]:
    """Also returns how many results were checked."""
    survey = Survey(store, study, {})
    found = list(dict.fromkeys([*_raw_records(store, survey), *_pack_records(store)]))
    evaluator = Evaluator(store, mirror, afresh=True)
    analysis = Analysis(study, survey, evaluator)
    found += [f"{work} cannot be scored: {why}" for work, why in evaluator.problems.items()]
    found += [*analysis.gaps.registrations, *doubts(analysis)]
    found += [
        f"{store.pack(c.job)} has lost records, so the cost is unknown." for c in analysis.cost if c.source == UNKNOWN
    ]
    for work in analysis.evaluated:
        path, evaluated = store.evaluation(work), evaluator.of(work)
        if path.exists() and evaluated and Evaluation.read(path) != evaluated.evaluation:
            found.append(f"{path} differs from what the predictions give.")
    tables = [line for name, text in exports.files(analysis).items() for line in _derived(store, study, name, text)]
    found += [edit] if tables and (edit := edit_since_tables(store, study)) else tables
    return found, len(analysis.evaluated)


def _raw_records(store: Store, survey: Survey) -> Iterator[str]:
    checked_data = set()
    for work, status in survey.statuses.items():
        result = Result.read(store.result(work))
        if result is None:
            if store.result(work).exists():
                yield f"{store.result(work)} is damaged or was edited."
            elif status.state == "lost":
                yield f"{store.work(work)} had finished, and its result is gone."
            continue
        for name, expected in result.files.items():
            actual = file_sha256(path := result.path(store, name))
            if actual != expected and not (actual is None and name == WEIGHTS):
                yield f"{path} {'is missing' if actual is None else 'does not match its checksum'}."
        if (key := (result.data_id, *result.data.values())) not in checked_data:
            checked_data.add(key)
            yield from _data(store, result)


def _data(store: Store, result: Result) -> Iterator[str]:
    """A missing file is no difference: it is made again, and must then match."""
    record = store.dataset(result.data_id)
    if record.exists() and not DataSet.read(record):
        yield f"{record} is damaged or was edited."
    for name, expected in result.data.items():
        if file_sha256(path := record.with_name(name)) not in (expected, None):
            yield f"{path} is not the data that the runs saw."


def _pack_records(store: Store) -> Iterator[str]:
    for folder in pack_folders(store):
        for kind, path in ((Pack, folder.file), (Accounting, folder.accounting_file)):
            if path.exists() and not kind.read(path):
                yield f"{path} is damaged or was edited."


def _derived(store: Store, study: Study, name: str, expected: str) -> list[str]:
    path = store.derived(study.name) / name
    is_from_release = not store.basis(study.name).exists()  # the first one, which wrote fewer fields and no curves
    if is_from_release and name == "curves.csv" and not path.exists():
        return []
    if not path.exists():
        return [f"{path} is missing. `heldout report` builds it."]
    stored_text = path.read_text("utf-8", "replace")
    if is_from_release:
        with suppress(ValueError, csv.Error):
            expected = _with_fields_of(stored_text, expected, name)
    elif name == "verdicts.json" and '"one_draw": [' not in stored_text:  # the second release did not write it
        verdicts = {key: _without(one, "one_draw") for key, one in json.loads(expected).items()}
        expected = json.dumps(verdicts, indent=2, ensure_ascii=False)
    pairs = zip_longest(stored_text.splitlines(), expected.splitlines(), fillvalue="(nothing)")
    lines = [
        f"{path}:{number}: differs from the records.\n    stored:     {stored.strip()}\n    recomputed: {right.strip()}"
        for number, (stored, right) in enumerate(pairs, 1)
        if stored != right
    ]
    rest = [f"{path}: and {len(lines) - _LINES_SHOWN} more lines differ."] * (len(lines) > _LINES_SHOWN)
    return lines[:_LINES_SHOWN] + rest


def _without(content: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in content.items() if name != key}


def _with_fields_of(stored: str, expected: str, name: str) -> str:
    if name.endswith(".json"):
        return json.dumps(_keys_of(json.loads(stored), json.loads(expected)), indent=2, ensure_ascii=False)
    width, text = len(next(csv.reader(io.StringIO(stored)), [])), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row[:width] for row in csv.reader(io.StringIO(expected)))
    return text.getvalue()


def _keys_of(stored: Any, expected: Any) -> Any:
    if not (isinstance(stored, dict) and isinstance(expected, dict)):
        return expected
    kept = (key for key in expected if key in stored or key not in _LATER_KEYS)
    return {key: _keys_of(stored.get(key), expected[key]) for key in kept}
