import json
from collections import Counter

import pytest
from support import ROOT, TINY, as_yaml, line, study_of

from heldout.study.loading import load_study
from heldout.study.runs import RunSettings

STUDIES = ROOT / "config/studies"


def ids(study):
    return {run.id for run in study.runs}


@pytest.mark.parametrize(
    "change",
    [
        {"train__learning_rate": 0.02},
        {"train__precision": "bf16"},
        {"train__threads": 2},
        {"model__positions": "rotary"},
        {"tests__roles__data_seed": 1},
        {"tests__roles__choice_seed": 1},
        {"tests__roles__max_scored": 10},
    ],
    ids=str,
)
def test_what_decides_a_result_changes_the_id(change):
    assert ids(study_of(**change)).isdisjoint(ids(study_of()))


def test_labels_rounds_and_recording_change_no_id():
    renamed = as_yaml(TINY).replace("first", "one").replace("  roles:", "  r:").replace("- roles", "- r")
    assert ids(study_of(renamed)) == ids(study_of())
    others = {"name": "other", "record__checkpoint_seconds": 1, "rounds__first__node": "h100", "train__beta1": 0.9}
    assert ids(study_of(**others)) == ids(study_of())


def test_equal_runs_in_two_rounds_are_one_run():
    study = study_of(rounds__second={"runs": [line()]})
    assert (len(study.runs), len(ids(study))) == (5, 4)


def test_the_front_end_study_has_447_runs():
    study = load_study(STUDIES / "front-ends.yaml")
    assert len(ids(study)) == 447
    assert Counter(run.round for run in study.runs) == {"first": 174, "second": 96, "follow-up": 177}
    assert Counter(study.settings.rounds[run.round].node for run in study.runs) == {"a100": 270, "h100": 177}


def test_the_pilot_is_part_of_the_study_and_looks_only_at_familiar_scores():
    pilot, study = (load_study(STUDIES / f"{name}.yaml") for name in ("front-ends-pilot", "front-ends"))
    assert ids(pilot) < ids(study)
    assert {run.test for run in pilot.runs} == set(study.tests)
    assert {plan.rule.score for plan in pilot.plans.values()} == {"familiar"}


def test_released_ids_and_defaults_never_change():
    """Ids leave defaults out, so a changed default would give an old id a new meaning."""
    pinned = json.loads((ROOT / "tests/fixtures/run_ids.json").read_text())
    for entry in pinned:
        given = RunSettings(**entry["given"])
        run = given.model_copy(update={"data": given.data.resolved()})
        assert run.id() == entry["id"] == RunSettings(**entry["stored"]).id()
