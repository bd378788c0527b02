"""The 19 commands: their flags, their results and their exit codes."""

import json
import tarfile
import zipfile

import pytest
import yaml

PLACES = "--results r --mirror m"
FILTERS = "--round r --arm a --arm b --test t --seed 0 --results r"
FLAGS = {
    "init": "--draft-site --centre lumi",
    "check": f"--site s {PLACES}",
    "run": f"--arm a --test t --seed 0 --round r --at model.width=8 {PLACES}",
    "plan": f"--effect 0.1 --sd 0.05 --site s --json {PLACES}",
    "data": f"--seed 0 {PLACES}",
    "doctor": "--site s --wait 0 --results r",
    "submit": f"--rounds r --round r --node n --go-ahead --site s {PLACES}",
    "status": f"--all --watch --page --json {PLACES}",
    "logs": f"--all {FILTERS}",
    "cancel": FILTERS,
    "rerun": FILTERS,
    "verdict": f"--scores s --column a=b --json {PLACES}",
    "report": PLACES,
    "follow-up": f"--seeds 5 --dry-run -n --effect 0.1 --site s {PLACES}",
    "compare": f"--out o {PLACES}",
    "verify": f"--audit {PLACES}",
    "archive": PLACES,
    "try": PLACES,
    "zero-shot": f"--task arc_easy --data d --passes 2 --limit 1 --json {PLACES}",
}
AFTER_THE_STUDY = {"data": ["words", "out"], "archive": ["out.zip"], "compare": ["wide.yaml"]}


def run_id(folder, study, **wanted):
    (row,) = [row for row in folder.rows(f"results/{study}/scores.csv") if wanted.items() <= row.items()]
    return row["run_id"]


def test_the_installed_program_lists_the_commands_and_exits_with_2_on_a_mistake(trained):
    assert set(FLAGS) <= set(trained.program("heldout", "--help").out.split())
    assert "absent.yaml" in trained.program("heldout", "check", "absent.yaml", code=2).text


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_accepted_and_an_unknown_one_is_not(trained, command):
    trained.heldout(command, *FLAGS[command].split(), "--help")
    trained.heldout(command, "--no-such-flag", "--help", code=2)


@pytest.mark.parametrize("command", sorted(set(FLAGS) - {"init", "doctor", "try", "zero-shot"}))
def test_a_study_that_is_not_there_is_a_mistake(trained, command):
    assert "absent.yaml" in trained.heldout(command, "absent.yaml", *AFTER_THE_STUDY.get(command, []), code=2).text


@pytest.mark.parametrize(
    "command",
    [
        "init other --centre absent",
        "run wide.yaml --arm absent",
        "data known.yaml absent out",
        "logs known.yaml --arm absent",
        "cancel known.yaml --test absent",
        "rerun known.yaml --round absent",
        "verdict known.yaml --scores absent.csv",
        "plan known.yaml --site absent.yaml",
        "doctor --site absent.yaml",
        "try absent a",
        "zero-shot absent --task absent --data arc.jsonl",
    ],
)
def test_a_name_that_is_not_there_is_a_mistake(untrained, command):
    assert "absent" in untrained.heldout(*command.split(), code=2).text


def test_init_makes_a_study_folder_and_overwrites_nothing(untrained):
    studies = ["quickstart", "demo", "front-ends", "front-ends-pilot", "front-ends-cpu", "abbie", "sq-baseline"]
    examples = ["kit-feed-forward", "gru-hybrid", "sorting", "tuned-recall"]
    assert set(untrained.contents()) >= {
        "Snakefile",
        "config/config.yaml",
        "profiles/site.yaml",
        "workflow/study.schema.json",
        *(f"profiles/{name}/config.yaml" for name in ["slurm", "a100", "h100"]),
        *(f"config/studies/{name}.yaml" for name in studies),
        *(f"examples/{name}.yaml" for name in examples),
    }
    (untrained / "profiles/site.yaml").write_text("# mine\n")
    before = untrained.contents()
    (untrained / "Snakefile").unlink()
    assert "site.yaml" in untrained.heldout("init", ".").text
    assert untrained.contents() == before


def test_init_starts_the_site_file_from_a_centre(untrained):
    untrained.heldout("init", "other", "--centre", "lumi")
    site, example = (untrained / "other/profiles/site.yaml"), (untrained / "profiles/sites/lumi.yaml")
    assert yaml.safe_load(site.read_text()) == yaml.safe_load(example.read_text())


def test_check_counts_the_runs_and_builds_the_users_modules(untrained):
    assert "known.yaml is valid: 6 runs in 1 round." in untrained.heldout("check", "known.yaml").text
    assert "mine passes the shared tests" in untrained.heldout("check", "own.yaml").text


def test_check_names_the_file_the_line_and_the_key_of_a_mistake(untrained):
    untrained.edit("wide.yaml", "heads: 2", "haeds: 2")
    text = untrained.heldout("check", "wide.yaml", code=2).text
    assert "wide.yaml:3" in text
    assert "haeds" in text


@pytest.mark.slow
def test_check_refuses_a_module_that_sees_later_tokens(untrained):
    untrained.edit("own_mixer.py", ", attn_mask=layout.visible", "")
    assert "mine" in untrained.heldout("check", "own.yaml", code=2).text


def test_run_trains_one_run_and_stores_nothing(untrained):
    before = untrained.contents()
    flags = ["--arm", "looped", "--test", "recall", "--seed", "0", "--round", "first"]
    text = untrained.heldout("run", "wide.yaml", *flags).text
    assert "first / recall / looped / seed 0: 11,584 parameters, on cpu" in text
    assert "step 4 of 4: loss " in text
    assert "Familiar score: " in text
    assert untrained.contents() == before


@pytest.mark.slow
def test_run_exits_with_1_if_the_run_diverges(untrained):
    untrained.edit("own_helper.py", "0.25", "float('nan')")
    assert "diverge" in untrained.heldout("run", "own.yaml", code=1).text.lower()


def test_plan_gives_what_remains_and_what_three_seeds_can_detect(untrained):
    assert "known: 6 of 6 runs remain" in untrained.heldout("plan", "known.yaml").text
    plan = untrained.heldout("plan", "known.yaml", "--effect", "0.1", "--sd", "0.05", "--json").json()
    assert set(plan) >= {"basis", "spent_node_hours", "disk_gb"}
    assert (plan["runs"], plan["remaining"], plan["effect_sds"]) == (6, 6, 2)
    assert plan["node_hours"] > 0
    assert set(plan["rounds"]["first"]) >= {"node", "runs", "remaining", "packs", "node_hours"}
    design = plan["hypotheses"]["good-wins"]
    assert set(design) >= {"false_positive_rate_two_modes", "false_positive_rate_overall", "power_overall"}
    assert set(design) >= {"seeds_needed", "seeds_needed_permutation"}
    assert design["seeds"] == 3
    assert design["false_positive_rate"] == pytest.approx(0.0352, abs=1e-4)
    assert design["power"] == pytest.approx(0.55, abs=0.01)


def test_data_writes_the_three_sets(untrained):
    untrained.heldout("data", "known.yaml", "words", "out")
    for name in ["train.tsv", "familiar.tsv", "held_out.tsv"]:
        assert (untrained / "out" / name).read_text() == (untrained / name).read_text()


@pytest.mark.parametrize(
    ("command", "code"),
    [("doctor", 1), ("doctor --wait 0", 1), ("submit known.yaml", 2), ("init other --draft-site", 2)],
)
def test_what_needs_slurm_says_so_without_it(untrained, command, code):
    assert "Slurm" in untrained.heldout(*command.split(), code=code).text


def test_cancel_leaves_finished_runs_alone(trained_copy):
    trained_copy.heldout("cancel", "known.yaml", "--arm", "good")
    assert trained_copy.heldout("status", "known.yaml", "--json").json()["finished"] == 6


def test_status_as_json(trained, untrained):
    states = ["finished", "diverged", "leaked", "running", "queued", "failed", "interrupted", "lost", "new"]
    for folder, state, remaining in [(untrained, "new", 6), (trained, "finished", 0)]:
        status = folder.heldout("status", "known.yaml", "--json").json()
        assert set(status) >= {"measures_remaining", "node_hours", "waiting", "notes"}
        assert (status["study"], status["total"], status["remaining"]) == ("known", 6, remaining)
        assert {name: status[name] for name in states} == dict.fromkeys(states, 0) | {state: 6}
        assert [run["state"] for run in status["runs"]] == [state] * 6
    (run,) = [run for run in status["runs"] if (run["arm"], run["seed"]) == ("poor", 2)]
    assert set(run) >= {"cause", "step", "steps", "seconds_left", "where", "marks", "log", "loss"}
    assert (run["round"], run["test"], run["familiar"], run["held_out"]) == ("first", "words", 1, 0.3)
    assert run["run_id"] == run_id(trained, "known", arm="poor", seed="2")


def test_status_ends_its_watch_when_nothing_runs_and_writes_a_page(trained_copy):
    page = trained_copy / "results/known/report/status.html"
    page.unlink()
    assert "poor" in trained_copy.heldout("status", "known.yaml", "--all", "--watch").text
    trained_copy.heldout("status", "known.yaml", "--page")
    assert "poor" in page.read_text()


def test_logs_shows_what_the_chosen_runs_printed(trained):
    text = trained.heldout("logs", "known.yaml", "--arm", "good", "--seed", "0", "--seed", "2").text
    assert [f"answered with seed {seed}" in text for seed in range(3)] == [True, False, True]


def test_rerun_sets_the_chosen_runs_aside(trained_copy):
    chosen = run_id(trained_copy, "known", arm="good", seed="1")
    result = (trained_copy / f"results/runs/{chosen}/result.json").read_bytes()
    trained_copy.heldout("rerun", "known.yaml", "--arm", "good", "--seed", "1")
    status = trained_copy.heldout("status", "known.yaml", "--json").json()
    assert [run["run_id"] for run in status["runs"] if run["state"] != "finished"] == [chosen]
    assert result in trained_copy.contents(f"results/runs/{chosen}/set-aside").values()
    assert trained_copy.heldout("verdict", "known.yaml", "--json").json()["good-wins"]["outcome"] == "incomplete"


def test_verdict_prints_the_outcome_and_what_verdicts_json_holds(trained):
    assert "good-wins: supported" in trained.heldout("verdict", "known.yaml").out
    stored = json.loads((trained / "results/known/verdicts.json").read_text())
    assert trained.heldout("verdict", "known.yaml", "--json").json() == stored


def test_a_hypothesis_changed_after_its_runs_is_amended(trained_copy):
    trained_copy.edit("known.yaml", "margin_sds: 2", "margin_sds: 9")
    verdict = trained_copy.heldout("verdict", "known.yaml", "--json").json()["good-wins"]
    assert (verdict["outcome"], verdict["registration"]["status"]) == ("failed", "amended")
    assert verdict["registration"]["original"]["outcome"] == "supported"


def test_follow_up_adds_a_round_on_unused_seeds(trained_copy):
    file = trained_copy / "known.yaml"
    before = file.read_text()
    assert "replicates" in trained_copy.heldout("follow-up", "known.yaml", "--dry-run").text
    assert file.read_text() == before
    trained_copy.heldout("follow-up", "known.yaml", "--seeds", "6")
    assert set(before.splitlines()) <= set(file.read_text().splitlines())
    runs = trained_copy.heldout("status", "known.yaml", "--json").json()["runs"]
    seeds = [run["seed"] for run in runs if run["state"] == "new"]
    assert (len(seeds), len(set(seeds) - {0, 1, 2})) == (12, 6)
    retest = trained_copy.heldout("verdict", "known.yaml", "--json").json()["good-wins-retest-words"]
    assert (retest["replicates"], retest["outcome"]) == ("good-wins", "incomplete")


def test_compare_sets_studies_side_by_side(trained, tmp_path):
    trained.heldout("compare", "known.yaml", "own.yaml", "--out", tmp_path)
    wanted = {f"comparison.{end}" for end in ["csv", "md", "tex", "png", "pdf"]}
    assert {path.name for path in tmp_path.iterdir()} >= wanted
    rows = trained.rows(tmp_path / "comparison.csv")
    assert [(row["study"], row["arm"]) for row in rows] == [("known", "good"), ("known", "poor"), ("own", "mine")]
    assert rows[0]["data"] == rows[1]["data"] != rows[2]["data"]
    assert {row["standing"] for row in rows} == {"exploratory"}


def test_verify_finds_no_difference_in_sound_results(trained):
    assert "Checked 6 results: 0 differences." in trained.heldout("verify", "known.yaml").text


@pytest.mark.slow
def test_an_audit_finds_no_leak_in_built_in_models(trained):
    assert "0 differences." in trained.heldout("verify", "wide.yaml", "--audit").text


def test_verify_finds_an_edited_table_and_changes_nothing(trained_copy):
    trained_copy.edit("results/wide/scores.csv", ",1888,", ",1999,")
    before = trained_copy.contents()
    assert "1 difference" in trained_copy.heldout("verify", "wide.yaml", code=1).text
    assert trained_copy.contents() == before


def test_report_makes_the_same_tables_again_from_the_records(trained_copy):
    folder = trained_copy / "results/known"
    before = {path.name: path.read_bytes() for path in [*folder.glob("*.csv"), folder / "verdicts.json"]}
    folder.rename(trained_copy / "deleted")
    assert "known: 6 of 6 runs finished" in trained_copy.heldout("report", "known.yaml").text
    assert {name: (folder / name).read_bytes() for name in before} == before
    assert "Is good better than poor?" in (folder / "report/index.html").read_text()


@pytest.mark.parametrize("name", ["own.zip", "own.tar.gz"])
def test_an_archive_has_no_weights_and_verifies_elsewhere(trained_copy, tmp_path, name):
    trained_copy.heldout("archive", "own.yaml", name)
    with (zipfile.ZipFile if name.endswith("zip") else tarfile.open)(trained_copy / name) as archive:
        archive.extractall(tmp_path / "unpacked", **({} if name.endswith("zip") else {"filter": "data"}))
    assert list((tmp_path / "unpacked").rglob("*.safetensors")) == []
    (study,) = (tmp_path / "unpacked").glob("**/study.yaml")
    trained_copy.path.rename(tmp_path / "gone")
    trained_copy.path = study.parent
    assert "0 differences." in trained_copy.heldout("verify", "study.yaml").text


def test_try_takes_an_id_the_start_of_one_or_a_folder(trained):
    whole = run_id(trained, "own")
    for run, text, answer in [
        (whole, "a b c", "C"),
        (whole[:-4], "c c b", "B"),
        (f"results/runs/{whole}", "b c d", "D"),
    ]:
        assert answer in trained.heldout("try", run, text).out.split()


def test_zero_shot_scores_a_run_on_text(trained):
    """The two rows ask the same and have opposite answers, so any model gets one right."""
    arguments = ["zero-shot", run_id(trained, "wide", test="book"), "--task", "arc_easy", "--data", "arc.jsonl"]
    scores = trained.heldout(*arguments, "--json").json()
    assert (scores["acc"], scores["acc_norm"], scores["acc_stderr"]) == (0.5, 0.5, 0.5)


def test_results_names_another_results_folder(trained_copy):
    (trained_copy / "results").rename(trained_copy / "elsewhere")

    def finished(*flags):
        return trained_copy.heldout("status", "known.yaml", "--json", *flags).json()["finished"]

    assert (finished(), finished("--results", "elsewhere")) == (0, 6)
    (trained_copy / "config/config.yaml").write_text("results: elsewhere\n")
    assert finished() == 6
