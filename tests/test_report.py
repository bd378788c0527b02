"""The pages in a real browser, and the exports in real readers."""

import os
import random
import shutil
import subprocess

import pytest
from conftest import unavailable
from fabricate import curve, fabricate, register_all, sparse_wins
from playwright.sync_api import sync_playwright
from support import ROOT, line, shell

from heldout.control.aggregate import analyse
from heldout.report import figures
from heldout.settings.yaml_file import read_yaml
from heldout.store.claims import Holder, take
from heldout.store.results import Progress, progress_file

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
AWKWARD = ["<script>alert(1)</script>", "=SUM(A1)", "$x^$ 50% _a_ #1 & {b}", "_[c] \\d |e| ~f"]


def program(name):
    return shutil.which(name) or unavailable(f"needs {name} on PATH")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)
        page = browser.new_context(offline=True, viewport={"width": 1280, "height": 900}).new_page()
        troubles = []
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: troubles.append(what))
        yield page
        browser.close()
    assert troubles == []


def shown(page, column):
    return page.locator(f"#runs tbody tr:visible td:nth-child({column})").all_inner_texts()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_report_leads_with_the_verdict_and_shows_every_seed(project, heldout, page):
    project.write(question="Is sparse better?")
    register_all(project)
    fabricate(project, sparse_wins)
    heldout("report", "study.yaml")
    page.goto(project.store.report("tiny").as_uri())
    text = page.inner_text("body")
    assert text.index("Is sparse better?") < text.index("It is supported") < text.index("0.825")
    assert "only a lead" in text
    assert project.table("report/tables/held-out-first.csv") == [
        {"test": "roles", "table": "0.225 (0.20, 0.25)", "sparse": "0.825 (0.80, 0.85)"}
    ]
    assert page.locator("h2").all_inner_texts() == [
        *("Verdicts", "Scores", "Behind the verdicts", "Curves", "Scores by category"),
        *("Kit use", "Sample mistakes", "Cost", "Provenance", "Runs"),
    ]
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 3
    links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert {link.rpartition(".")[2] for link in links} == {"csv", "md", "tex", "pdf", "png"}
    assert all((project.store.report("tiny").parent / link).exists() for link in links)


def test_the_figure_has_a_dot_for_each_seed_in_its_arms_own_colour(project, monkeypatch):
    project.write(rounds__later={"runs": [line(["sparse"], seeds=[2, 3, 4])]})
    fabricate(project, sparse_wins)
    monkeypatch.setattr(figures, "_saved", lambda figure: figure)
    analysis, dots = analyse(project.store, project.study), []
    for round_ in ("first", "later"):
        lines = next(figures.draw_round(analysis, round_)).files.axes[0].lines
        dots += [(one.get_color(), list(one.get_xdata())) for one in lines if one.get_gid() == "seeds"]
    table, sparse = figures.COLOURS[:2]
    assert dots == [(table, [0.2, 0.25]), (sparse, [0.8, 0.85]), (sparse, [0.8, 0.85, 0.8])]


def test_the_status_page_shows_a_half_finished_study_and_refreshes(project, heldout, page):
    project.write(rounds__first__runs__0__seeds=[0, 1, 2])
    runs, store = project.study.runs, project.store
    fabricate(project, sparse_wins, runs[:3])
    running, failed = (
        take(store.attempts(run.id), Holder.of(os.getpid(), node="a100", gpu="2", job="71")) for run in runs[3:5]
    )
    Progress(step=10, steps=30, seconds=45, curve=curve(30, 0.5, 0.3)).write(progress_file(running))
    failed.end("failed", "out of memory: <b>CUDA</b>")
    assert "step 10 of 30, 90 seconds left" in heldout("status", "study.yaml", "--page")
    page.clock.install()
    page.goto(store.status_page("tiny").as_uri())
    assert "3 of 6 runs finished" in page.inner_text("#count")
    assert shown(page, 5) == ["finished"] * 3 + ["running", "failed", "new"]
    assert shown(page, 10)[3] == "1 min 30 s" and "GPU 2, job 71" in shown(page, 11)[3]
    assert page.locator("#runs svg").count() == 4 and fits(page)
    page.select_option("select[name=state]", "failed")
    assert "out of memory: <b>CUDA</b>" in shown(page, 12)[0]

    running.end("failed", "another cause")
    assert "2 failed" in heldout("status", "study.yaml", "--page", "--watch")
    with page.expect_navigation():
        page.clock.fast_forward(11_000)
    assert shown(page, 5) == ["failed", "failed"]
    on_status_page = page.inner_html("#runs")
    heldout("report", "study.yaml")
    page.goto(f"{store.report('tiny').as_uri()}#state=failed")
    assert page.inner_html("#runs") == on_status_page
    assert "It cannot be judged yet" in page.inner_text("#verdicts")


@pytest.mark.slow
def test_the_447_run_report_is_small_and_can_be_filtered(project, heldout, page):
    content = read_yaml(ROOT / "config/studies/front-ends.yaml").root.value
    tests = {
        name: {"kind": "grid_roles", "programs": 50, "familiar": 40, "max_steps": 2, "data_seed": i}
        for i, name in enumerate(content["tests"])
    }
    project.write(content, tests=tests)
    fabricate(project, lambda run: random.Random(run.id).random(), parts_used=100)
    heldout("report", "study.yaml")
    report = project.store.report("front-ends")
    assert report.stat().st_size < 10e6
    page.goto(report.as_uri())
    assert len(shown(page, 1)) == 447 and fits(page)
    for name, value, left in (("round", "first", 174), ("arm", "table", 24), ("test", "roles", 3)):
        page.select_option(f"select[name={name}]", value)
        assert len(shown(page, 1)) == left
    assert page.locator("#scores td:visible").count() == 2


def test_users_text_stays_text(project, heldout, page):
    script, formula, maths, marks = AWKWARD
    project.write(
        question=" ".join(AWKWARD),
        arms={name: {"train": {"steps": 10 + i}} for i, name in enumerate(AWKWARD)},
        tests={maths: {"kind": "grid_roles", "programs": 50, "familiar": 20, "max_steps": 2}},
        rounds={"../" + formula: {"runs": [line(AWKWARD, [maths], [0, 1])]}},
        hypotheses={
            script: {"round": "../" + formula, "arm": formula, "against": marks, "tests": [maths], "note": script}
        },
    )
    fabricate(project, sparse_wins)
    heldout("report", "study.yaml")
    folder = project.store.report("tiny").parent
    for name in ("index.html", "status.html"):
        page.goto((folder / name).as_uri())
        assert page.inner_text(".question") == " ".join(AWKWARD)
        assert shown(page, 3)[::2] == AWKWARD
    assert [row["arm"] for row in project.table()][::2] == [script, "'=SUM(A1)", maths, marks]
    assert f"{script}: failed" in heldout("verdict", "study.yaml", "--scores", folder.parent / "scores.csv")
    assert "&lt;script&gt;" in (folder / "tables/models.md").read_text()

    for figure in folder.glob("figures/*.pdf"):
        assert all(text in shell(program("pdftotext"), figure, "-") for text in AWKWARD)
    inputs = "\n\n".join(rf"\input{{{path.name}}}" for path in sorted(folder.glob("tables/*.tex")))
    preamble = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=200cm"
    (folder / "tables/all.ltx").write_text(rf"{preamble}\begin{{document}}\ttfamily {inputs}\end{{document}}")
    subprocess.run(
        [program("pdflatex"), "-halt-on-error", "all.ltx"], cwd=folder / "tables", check=True, stdin=subprocess.DEVNULL
    )
    typeset = shell("pdftotext", folder / "tables/all.pdf", "-")
    assert all(text in typeset for text in (script, formula, "50%", "#1 & {b}"))
