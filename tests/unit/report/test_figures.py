"""What the figures hold, and `heldout report --only`."""

import math

import pytest
from matplotlib.figure import Figure
from support import line, program, shell
from support.fabricate import fabricate, sparse_wins
from support.reading import csv_rows, folder_of

from heldout.control.aggregate import analyse
from heldout.report.drawing import Chart, draw
from heldout.report.figures import round_charts
from heldout.report.plots import COLOURS, Line, Panel, Scale, lines, strips
from heldout.report.selection import selected


def words_of(pdf):
    return set(shell(program("pdftotext"), pdf, "-").split())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_figure_has_a_dot_for_each_seed_in_its_arms_own_colour(project):
    project.write(rounds__later={"runs": [line(["sparse"], seeds=[2, 3, 4])]})
    fabricate(project, sparse_wins)
    analysis, dots = analyse(project.store, project.study), []
    for round_ in ("first", "later"):
        ((_, _, chart),) = round_charts(analysis, round_)["scores"]
        tags = strips(chart.panels[0], Figure().subplots())
        dots += [(mark.get_color(), list(mark.get_xdata())) for mark, kind, _ in tags if kind == "dots"]
    table, sparse = COLOURS[:2]
    assert dots == [(table, [0.2, 0.25]), (sparse, [0.8, 0.85]), (sparse, [0.8, 0.85, 0.8])]


def test_a_seed_with_no_value_leaves_the_others_without_a_mean():
    panel = Panel("", Scale("x"), Scale("y"), [Line(0, [(1, [2, 4]), (2, [1, math.nan]), (3, [5, 7])])])
    tags = lines(panel, panel.y, Figure().subplots())
    drawn = {kind: list(mark.get_ydata()) for mark, kind, _ in tags if kind in ("line", "dots")}
    assert drawn == {"line": [3, 6], "dots": [2, 4, 1, 5, 7]}


@pytest.mark.parametrize("values", [[], [0], [1e-16, 1e-16], [1e-16, 1e300], [-3, math.inf], [1, 1 + 1e-13]])
def test_any_values_can_be_drawn(values):
    points = [(index, [value]) for index, value in enumerate(values)]
    panel = Panel("t", Scale("x", is_whole=True), Scale("y", log_from=10), [Line(0, points)] if points else [])
    assert draw(Chart([panel])).files["png"].startswith(b"\x89PNG")


def test_a_selection_holds_just_its_runs_and_the_whole_studys_verdicts(reported, heldout, tmp_path):
    report = folder_of(project := reported("small"))
    before, only = files_in(report), ["--only", "arm=sparse", "--only", "test=roles", "--only", "round=first"]
    heldout("report", project.study_file, "--results", project.results, *only, "--out", out := tmp_path / "out")
    assert files_in(report) == before
    figures = {path.stem for path in out.glob("figures/*.png")}
    assert figures == {"scores-first", "curves-first", "loss-first", "hypothesis-better"}
    names = {"roles", "pairs", "table", "sparse", "dense"}
    assert words_of(out / "figures/scores-first.pdf") & names == {"roles", "sparse"}
    assert words_of(out / "figures/hypothesis-better.pdf") & names == {"roles", "sparse", "table"}
    for name in ("tables/statistics-better.csv", "tables/hypothesis-better.csv", "tables/verdicts.csv"):
        assert csv_rows((out / name).read_text()) == csv_rows((report / name).read_text())[:1]
    assert not [path for path in out.glob("tables/*") if "dense" in path.read_text() or "later" in path.name]


def test_values_of_a_key_add_up_and_a_tests_name_means_all_its_cells(project):
    project.write(rounds__first__runs=[line(["table", "sparse"]), line(vary={"model.width": [32, 64]})])
    narrow, wide = "roles [model.width=32]", "roles [model.width=64]"
    for terms, places in {
        ("test=roles",): {"roles", narrow, wide},
        ("test=roles []", f"test={wide}"): {"roles", wide},
        ("test=roles", "model.width=32.0"): {narrow},
    }.items():
        assert selected(project.study, terms).allowed == {"test": places}


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (["arm=spars"], "Did you mean 'sparse'?"),
        (["arms=sparse"], "Did you mean 'arm'?"),
        (["sparse"], "takes KEY=VALUE"),
        (["arm=dense", "round=later"], "No run matches"),
    ],
)
def test_a_wrong_selection_is_explained(reported, heldout, tmp_path, terms, message):
    project, only = reported("small"), [f"--only={term}" for term in terms]
    out = tmp_path / "out"
    assert message in heldout("report", project.study_file, "--results", project.results, *only, "--out", out, code=2)
    assert not out.exists()


def test_a_selection_destroys_nothing_in_its_folder(finished, heldout):
    out, command = finished.folder / "out", ("report", "study.yaml", "--only", "arm=table")
    assert "needs --out" in heldout(*command, code=2)
    assert "another folder" in heldout(*command, "--out", finished.store.report("tiny").parent, code=2)
    (out / "figures").mkdir(parents=True)
    (out / "figures/mine.png").write_text("mine")
    heldout("report", "study.yaml", "--only", "arm=sparse", "--out", out)
    heldout(*command, "--out", out)
    table = out / "tables/held-out-first.tex"
    assert "sparse" not in table.read_text()
    table.write_text("edited")
    before = files_in(out)
    assert "tables/held-out-first.tex" in heldout(*command, "--out", out, code=2)
    assert files_in(out) == before and before[out / "figures/mine.png"] == b"mine"


def test_a_study_with_no_finished_run_has_no_figure(project):
    assert not any(round_charts(analyse(project.store, project.study), "first").values())


@pytest.mark.slow
def test_a_selection_keeps_the_tuning_of_its_arm_and_the_cells_of_its_value(reported, heldout, tmp_path):
    project = reported("varied")
    command = ("report", project.study_file, "--results", project.results, "--only", "arm=delta")
    heldout(*command, "--only", "round=first", "--out", tmp_path / "tuned")
    assert {row["arm"] for row in csv_rows((tmp_path / "tuned/tables/tuning-first.csv").read_text())} == {"delta"}
    assert "attention" not in words_of(tmp_path / "tuned/figures/tuning-train-learning-rate-first-recall.pdf")
    heldout(*command, "--only", "model.width=32", "--out", tmp_path / "cell")
    rows = csv_rows((tmp_path / "cell/tables/held-out-widths.csv").read_text())
    assert [row["test"] for row in rows] == ["recall [model.width=32]"]
