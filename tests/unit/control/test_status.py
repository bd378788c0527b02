"""`heldout status` keeps little of what it reads. It must still say what a whole reading does."""

import json

import pytest
from support import line
from support.fabricate import fabricate, register_all, sparse_wins

from heldout.control.status import StatusView
from heldout.settings.base import digest
from heldout.store.files import read_content
from heldout.store.results import PREDICTIONS, WEIGHTS, read_result


def said(project, brief):
    view = StatusView(project.study, project.store, None, brief)
    view.refresh(page=False)
    return view.as_text(every=False), view.as_data()


@pytest.fixture
def measured(project):
    project.write(arms__sparse__front_end__refine=1, measures={"refine": [0]})
    register_all(project)
    fabricate(project, sparse_wins, measures=True)
    return project


def test_it_sees_each_damaged_file_at_once(measured):
    store, (run, measure) = measured.store, measured.study.runs[-1].works()
    assert said(measured, False) == said(measured, True) and said(measured, True)[1]["measures_remaining"] == 0
    for work, left in ((run, "remaining"), (measure, "measures_remaining")):
        for path in (store.result(work), read_result(store, work).path(store, PREDICTIONS)):
            whole = path.read_bytes()
            path.write_bytes(whole.replace(b"e", b"E", 1))
            assert said(measured, True) == said(measured, False) and said(measured, True)[1][left] == 1
            path.write_bytes(whole)

    result = read_result(store, run)
    result.model_copy(update={"files": result.files | {WEIGHTS: "of a later training"}}).write(store.result(run))
    assert said(measured, True) == said(measured, False) and said(measured, True)[1]["measures_remaining"] == 1


def test_it_says_when_a_measure_cannot_be_scored(measured):
    _, measure = measured.study.runs[-1].works()
    read_result(measured.store, measure).model_copy(update={"data": {}}).write(measured.store.result(measure))
    assert f"{measure} finished but cannot be scored" in said(measured, True)[0]


def test_a_verdict_on_a_measure_releases_withheld_scores(project):
    claim = {"round": "first", "arm": {"arm": "sparse", "refine": 0}, "against": "table", "tests": ["roles"]}
    project.write(
        arms__sparse__front_end__refine=1,
        measures={"refine": [0]},
        hypotheses={"better": claim},
        tests__pairs={"kind": "grid_pairs", "programs": 300, "familiar": 60, "withhold_until": "better"},
        rounds__first__runs=[line(["table", "sparse"], ["roles", "pairs"], [0, 1])],
    )
    register_all(project)
    fabricate(project, sparse_wins, measures=True)
    assert said(project, False) == said(project, True) and "withheld" not in said(project, True)[0]


@pytest.mark.parametrize("value", ["half a pair: \ud800", "é", 1e-05, 5e-324, 0.1 + 0.2])
def test_whatever_was_written_is_read(tmp_path, value):
    content = {"format": 1, "value": value}
    (path := tmp_path / "record.json").write_text(json.dumps(content | {"checksum": digest(content)}))
    assert read_content(path)["value"] == value
