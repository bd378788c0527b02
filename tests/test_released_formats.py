"""Results stored by a release open in every later one. A fixture here is never made anew."""

import csv
import json
import shutil

import pytest
from support import ROOT


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name)
def test_it_opens_verifies_and_leaves_no_run_remaining(project, heldout, stored):
    shutil.copytree(stored, project.folder, dirs_exist_ok=True)
    assert "Checked 6 results: 0 differences" in heldout("verify", "study.yaml")
    assert project.remaining() == 0 and project.status()["measures_remaining"] == 0
    assert heldout("try", project.study.runs[-1].id, "3 4 flip")

    shutil.rmtree(project.results / "stored")
    heldout("report", "study.yaml")
    for table in (stored / "results/stored").glob("*.csv"):
        old = list(csv.DictReader(table.read_text().splitlines()))
        assert [{key: new[key] for key in row} for row, new in zip(old, project.table(table.name), strict=True)] == old
    assert project.verdicts() == json.loads((stored / "results/stored/verdicts.json").read_text())
