"""`heldout run`: one run in this process."""

import io
import pdb
import re
import sys
import traceback

import pytest
from support import line
from support.in_process import attempted, stay_in_process

from heldout.store.results import read_result

LAYER = """import torch
class Mine(torch.nn.Linear):
    def forward(self, x):
        {first}
        return super().forward(x)
def build(settings, width): return Mine(width, width)
"""


@pytest.fixture
def with_layer(project, monkeypatch):
    def write(first):
        stay_in_process(monkeypatch)
        (project.folder / "mine.py").write_text(LAYER.format(first=first))
        mixer = {"kind": "module", "file": "mine.py"}
        project.write(arms__table__mixer=mixer, rounds__first__runs=[line()], hypotheses=None, train__steps=2)

    return write


def test_it_trains_the_studys_run_but_stores_nothing_and_shows_no_held_out_score(project, heldout):
    project.write(rounds__first__runs=[line(seeds=[1])], hypotheses=None, record__curve_examples=60)
    shown = heldout("run", "study.yaml", "--arm", "table", "--test", "roles", "--seed", 1)
    assert not project.results.exists() and not re.search(r"(?i)held.out.*\d", shown)
    attempted(project, *project.packs())
    curve = read_result(project.store, project.study.runs[0].id).curve
    assert re.findall(r"loss ([\d.]+)", shown) == [f"{point.loss:.4f}" for point in curve]
    assert f"Familiar score: {curve[-1].familiar:.4f}" in shown
    before = set(project.results.rglob("*"))
    assert heldout("run", "study.yaml") == shown and set(project.results.rglob("*")) == before


def test_a_debugger_stops_in_the_module_and_a_traceback_has_its_lines(with_layer, heldout, monkeypatch):
    with_layer("breakpoint(); x = x.no_such_thing")
    debugger = pdb.Pdb(stdin=io.StringIO("list\ncontinue\n"), stdout=(shown := io.StringIO()), nosigint=True)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    with pytest.raises(AttributeError) as failure:
        heldout("run", "study.yaml")
    assert "class Mine(torch.nn.Linear):" in shown.getvalue()
    assert "x = x.no_such_thing" in "".join(traceback.format_tb(failure.tb))


def test_a_leak_gets_no_score(with_layer, heldout):
    with_layer("x = x.roll(-1, 1)")
    assert "Leaked" in (shown := heldout("run", "study.yaml", code=1)) and "Familiar score" not in shown


def test_it_asks_which_run_is_meant(heldout):
    assert "Add --arm with one of: table, sparse" in heldout("run", "study.yaml", code=2)
    assert "Did you mean 'table'?" in heldout("run", "study.yaml", "--arm", "tabel", code=2)
