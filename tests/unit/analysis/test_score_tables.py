"""Tables of scores as trackers export them."""

import json

import pytest
from support import TINY, line

from heldout.analysis.score_sheet import ScoreSheet

RUNS = [(arm, seed, base + seed / 100) for arm, base in (("table", 0.2), ("sparse", 0.6)) for seed in range(3)]
LONG = [(test, *run[:2], run[2] + extra) for test, extra in (("roles", 0), ("far-off", 0.1)) for run in RUNS]


def rows(header, form, runs=RUNS):
    named = [dict(zip("asv", run[-3:], strict=True), t=run[0], w=run[-1] + 0.1) for run in runs]
    return "\n".join([header, *(form.format(**one) for one in named), ""])


@pytest.fixture
def verdict(project, heldout):
    tests = ["roles", "far-off"]
    project.write(
        tests={name: TINY["tests"]["roles"] | {"data_seed": seed} for seed, name in enumerate(tests)},
        rounds__first__runs=[line(["table", "sparse"], tests, range(3))],
        hypotheses__better__tests=tests,
    )

    def run(content, *flags, code=0):
        (project.folder / "t.csv").write_text(content)
        printed = heldout("verdict", "study.yaml", "--scores", "t.csv", "--json", *flags, code=code)
        return printed if code else json.loads(printed)["better"]

    return run


CLEAN = rows("test,arm,seed,held_out", "{t},{a},{s},{v}", LONG)
ONE_TEST_A_RUN = rows("arm,seed,held_out/roles,held_out/far-off", "{a},{s},{v},") + rows("", "{a},{s},,{w}")


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (
            rows(
                "run_id,status,params.test,params.arm,params.seed,metrics.held_out", "x,FINISHED,{t},{a},{s},{v}", LONG
            ),
            [],
        ),
        (rows("Name,State,arm,seed,loss,roles/held_out,far-off/held_out", "n,finished,{a},{s},nll,{v},{w}"), []),
        (rows("arm,seed,Roles,far off", "{a},{s},{v},{w}"), []),
        (ONE_TEST_A_RUN, []),
        (rows("task,arm,seed,held_out,acc", "{t},{a},{s},0,{v}", LONG), ["test=task", "held_out=acc"]),
        (rows("arm,seed,one,two", "{a},{s},{v},{w}"), ["roles/held_out=one", "far-off=two"]),
    ],
    ids=["mlflow", "wandb", "wide", "one test a run", "mapped", "mapped wide"],
)
def test_an_export_gives_the_same_verdict(verdict, content, flags):
    found = verdict(content, *(word for flag in flags for word in ("--column", flag)))
    assert found == verdict(CLEAN) and found["tests"]["far-off"]["arm"]["mean"] == pytest.approx(0.71)


@pytest.mark.parametrize(
    ("header", "flags", "words"),
    [
        ("arm,seed,roles,roles/held_out", [], "roles, roles/held_out could each be roles/held_out"),
        ("arm,seed,test,eval/held_out", [], "`--column held_out=eval/held_out`"),
        ("arm,seed,test,held_out,metrics.held_out", [], "could each be held_out"),
        ("arm,seed,test,loss", [], "no header with the column held_out"),
        ("arm,seed,held_out", [], "no header with the column test"),
        ("arm,seed,test,accuracy", ["--column", "held_out=acuracy"], "Did you mean 'accuracy'"),
        ("arm,seed,test,accuracy", ["--column", "score=accuracy"], "'score' is no key"),
        ("arm,seed,test,accuracy", ["--column", "accuracy"], "--column takes KEY=NAME"),
    ],
)
def test_an_unclear_column_is_asked_about(verdict, header, flags, words):
    assert words in verdict(rows(header, "{a},{s},{v}"), *flags, code=2)


@pytest.mark.parametrize(("column", "state"), [("State", "crashed"), ("status", "RUNNING"), ("state", "preempted")])
def test_an_unfinished_run_is_never_a_score(project, verdict, column, state):
    whole = rows(f"{column},test,arm,seed,held_out", "finished,{t},{a},{s},{v}", LONG)
    cut = whole.replace("finished,roles,sparse,0,0.6", f"{state},roles,sparse,0,0.01") + f"{state},,,,\n"
    found = verdict(cut)
    assert (found["outcome"], found["tests"]["roles"]["missing"]) == ("incomplete", ["roles / sparse / seed 0"])
    assert (
        f"2 rows whose state is {state}, on line 5, 14"
        in ScoreSheet(project.folder / "t.csv", project.study).notes()[-1]
    )
    assert verdict(cut + "finished,roles,sparse,0,0.6\n") == verdict(CLEAN)


@pytest.mark.parametrize("score", ["perplexity", "loss"])
def test_a_table_of_text_scores_needs_no_accuracy(project, verdict, score):
    (project.folder / "book.txt").write_text("some words")
    project.write(
        tests={"roles": {"kind": "text", "corpus": "book.txt"}},
        rounds__first__runs=[line(["table", "sparse"], seeds=range(3))],
        hypotheses__better__score=score,
    )
    found = verdict(rows(f"test,arm,seed,{score}", "roles,{a},{s},2{v}"))
    assert (found["outcome"], found["tests"]["roles"]["difference"]) == ("failed", pytest.approx(-0.4))
    assert verdict(rows("arm,seed,roles", "{a},{s},2{v}")) == found
    for name in ("val_score", "held_out"):
        other = rows(f"test,arm,seed,{name}", "roles,{a},{s},2{v}")
        assert f"`--column {score}={name}`" in verdict(other, code=2)
        assert verdict(other, "--column", f"{score}={name}") == found


def test_a_percent_sign_in_a_title_holds_for_every_share(project):
    (path := project.folder / "t.csv").write_text("test,arm,seed,held_out %,held_out_labels %\nroles,table,0,0.5,0.5\n")
    ((row,),) = ScoreSheet(path, project.study).rows.values()
    assert row.score.values == {"held_out": 0.005, "held_out_labels": 0.005}
