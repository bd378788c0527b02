"""`heldout compare`."""

import shutil

from support import ROOT, line
from support.fabricate import fabricate, sparse_wins
from support.in_process import stay_in_process


def test_arms_of_two_studies_stand_beside_the_settings_that_differ(project, heldout, monkeypatch):
    stay_in_process(monkeypatch)
    arms = {
        "arms": {"table": {}, "own": {"mixer": {"kind": "module", "file": "gru_mixer.py", "files": ["gru_helpers.py"]}}}
    }
    for name, width in (("narrow", 16), ("wide", 32)):
        shutil.copytree(ROOT / "examples", project.folder / name)
        project.study_file = project.folder / name / "study.yaml"
        lines = [line(["own"], seeds=[0, 1])]
        project.write(name=name, model__width=width, rounds__first__runs=lines, hypotheses=None, **arms)
        fabricate(project, lambda run: run.settings.model.width / 40)
    said = heldout("compare", "narrow/study.yaml", "wide/study.yaml")
    assert said.startswith("Exploratory") and "data sets" not in said
    rows = project.rows(project.folder / "comparison/comparison.csv")
    assert [(row["study"], row["model.width"], row["held-out: mean (seeds)"], row["standing"]) for row in rows] == [
        ("narrow", "16", "0.400 (0.400, 0.400)", "exploratory"),
        ("wide", "32", "0.800 (0.800, 0.800)", "exploratory"),
    ]
    assert [title for title in rows[0] if "." in title] == ["model.width"]
    assert (project.folder / "comparison/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_a_pilot_stays_hidden_and_other_data_is_kept_apart(project, heldout):
    assert "has no finished run of tiny" in heldout("compare", "study.yaml", code=2)
    pilot = {"pilot": True, "runs": [line(seeds=[5], vary={"test.data_seed": [1]})]}
    project.write(rounds__trial=pilot)
    fabricate(project, sparse_wins)
    assert "The rows are of 2 data sets" in heldout("compare", "study.yaml", "--out", "out")
    last = project.rows(project.folder / "out/comparison.csv")[-1]
    assert (last["data"], last["test.data_seed"], last["held-out: mean (seeds)"]) == ("2", "1", "pilot")
