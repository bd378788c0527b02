"""The derived tables, verdicts.json and the report. Columns and keys may be added, but not lost or reordered."""

import json

import pytest

RUN = "study round test arm seed run_id {varied}"
STEPS = "state_rms direction_step relative_step raw_step kl top_change drift loss"
COLUMNS = {
    "scores": f"""{RUN} familiar held_out train_seconds state capped checkpoint marks familiar_examples
        held_out_examples steps parameters tokens flops perplexity loss parts_used kit_perplexity collapsed hardware
        source reruns kit_use_by""",
    "tuning": f"{RUN} by score familiar_loss state chosen train_seconds",
    "measures": f"""{RUN} refine passes exit_below benchmark familiar held_out perplexity loss mean_passes acc
        acc_stderr acc_norm acc_norm_stderr perplexity_stderr state capped""",
    "curves": "run_id step name value",
    "checkpoints": f"{RUN} checkpoint step familiar held_out marks",
    "convergence": f"{RUN} trained pass {STEPS} {STEPS.replace(' ', '_p95 ')}_p95",
    "categories": f"{RUN} kind name count examples share marks",
    "cost": """round node node_hours gpu_hours core_hours training_node_hours measuring_node_hours failed_node_hours
        unfinished_node_hours idle_node_hours source""",
    "cost_lines": "round node job use test arm seed run_id node_hours gpu_hours core_hours source",
}
LABELS = {"scores": " held_out_labels familiar_labels", "measures": " familiar_labels held_out_labels"}


def picked(rows, columns, **wanted):
    return [tuple(row[name] for name in columns.split()) for row in rows if wanted.items() <= row.items()]


@pytest.mark.parametrize("table", COLUMNS)
@pytest.mark.parametrize("study", ["known", "wide"])
def test_a_table_has_these_columns_in_this_order(trained, study, table):
    if study == "wide":
        wanted = (COLUMNS[table].format(varied="model.width train.learning_rate") + LABELS.get(table, "")).split()
    else:
        wanted = COLUMNS[table].format(varied="").split()
    assert [name for name in trained.columns(f"results/{study}/{table}.csv") if name in wanted] == wanted


def test_scores_has_a_row_for_each_run(trained):
    rows = trained.rows("results/known/scores.csv")
    assert {(row["arm"], int(row["seed"])): float(row["held_out"]) for row in rows} == {
        **{("good", 0): 0.8, ("good", 1): 0.9, ("good", 2): 1.0},
        **{("poor", 0): 0.1, ("poor", 1): 0.2, ("poor", 2): 0.3},
    }
    columns = "study round test familiar state capped checkpoint familiar_examples held_out_examples reruns"
    assert picked(rows, columns) == [("known", "first", "words", "1", "finished", "false", "last", "4", "10", "0")] * 6
    assert trained.rows("results/known/tuning.csv") == []


def test_kits_labels_and_text_fill_their_own_columns_of_scores(trained):
    rows = trained.rows("results/wide/scores.csv")

    def filled(column):
        return {(row["arm"], row["test"]) for row in rows if row[column]}

    for column in ["parts_used", "kit_perplexity", "collapsed", "kit_use_by"]:
        assert filled(column) == {("kit", "recall")}
    assert filled("perplexity") == filled("loss") == {("plain", "book")}
    assert filled("held_out_labels") == {("kit", "recall"), ("looped", "recall"), ("plain", "recall")}
    assert picked(rows, "model.width parameters", arm="plain", test="recall") == [("8", "1888"), ("16", "5312")]


def test_tuning_chooses_a_point_in_each_cell_and_scores_has_only_the_judged_runs(trained):
    tuning, keys = trained.rows("results/wide/tuning.csv"), "model.width train.learning_rate"
    assert set(picked(tuning, f"{keys} seed by")) == {
        (width, rate, "100", "familiar") for width in ["8", "16"] for rate in ["0.001", "0.01"]
    }
    judged = picked(trained.rows("results/wide/scores.csv"), keys, arm="plain", test="recall")
    assert picked(tuning, keys, chosen="true") == judged
    assert len(judged) == 2


def test_each_measure_has_its_rows(trained):
    rows = trained.rows("results/wide/measures.csv")
    assert set(picked(rows, "refine", arm="kit")) == {("0",), ("1",)}
    assert set(picked(rows, "passes exit_below", arm="looped")) == {("2", ""), ("3", ""), ("3", "0.1")}
    assert picked(rows, "test acc acc_norm", benchmark="arc_easy") == [("book", "0.5", "0.5")]
    assert set(picked(trained.rows("results/wide/convergence.csv"), "arm trained pass")) >= {
        ("looped", learnt, number) for learnt in ["true", "false"] for number in "123"
    }
    checkpoints = picked(trained.rows("results/wide/checkpoints.csv"), "checkpoint", arm="kit")
    assert set(checkpoints) == {("last",), ("best_familiar",), ("best_held_out",)}


def test_categories_counts_the_right_answers(trained):
    rows = trained.rows("results/known/categories.csv")
    assert picked(rows, "name count examples share", arm="good", seed="0", kind="category") == [
        ("early", "5", "5", "1"),
        ("late", "3", "5", "0.6"),
    ]
    assert ("labels", "4 pairs") in picked(trained.rows("results/wide/categories.csv"), "kind name")


def test_curves_has_each_name_at_each_point(trained):
    names = ["loss", "familiar", "held_out", "learning_rate", "gradient_norm"]
    points = set(picked(trained.rows("results/own/curves.csv"), "step name"))
    assert points >= {(step, name) for step in ["30", "60"] for name in names}


def test_cost_is_local_and_its_parts_add_up(trained):
    (row,) = trained.rows("results/wide/cost.csv")
    assert (row["round"], row["node"]) == ("first", "local")
    total = float(row["node_hours"])
    assert total > 0
    uses = ["training", "measuring", "failed", "unfinished", "idle"]
    assert sum(float(row[f"{use}_node_hours"]) for use in uses) == pytest.approx(total)
    assert sum(float(line["node_hours"]) for line in trained.rows("results/wide/cost_lines.csv")) == pytest.approx(
        total
    )


def test_verdicts_json_has_these_keys(trained):
    verdict = json.loads((trained / "results/known/verdicts.json").read_text())["good-wins"]
    test = verdict["tests"]["words"]
    side = "label planned planned_seeds values mean familiar_mean two_groups parameters tokens flops"
    for table, keys in [
        (verdict, "outcome wins wins_needed reason lead rule lower_is_better tests rounds replicates note looks"),
        (verdict, "registration one_draw"),
        (verdict["rule"], "score reaches wins_needed rule margin_sds alpha min_effect equivalent_within"),
        (verdict["rule"], "familiar_within familiar_floor"),
        (verdict["registration"], "status why time hash commit study_commit amended_at original"),
        (test, "arm against complete evidence because paired chance difference margin win lead p p_floor p_holm"),
        (test, "p_adjusted interval interval_90 welch_interval probability_of_improvement familiar_difference"),
        (test, "baseline_familiar flags missing reruns arms"),
        (test["arm"], side),
        (test["against"], side),
    ]:
        assert set(keys.split()) - set(table) == set()
    assert (verdict["outcome"], verdict["lead"], verdict["looks"]) == ("supported", True, 1)
    assert verdict["registration"]["status"] == "registered"
    assert test["arm"]["values"] == {"0": 0.8, "1": 0.9, "2": 1.0}
    assert (test["difference"], test["margin"]) == pytest.approx((0.7, 0.2))
    assert (test["evidence"], test["because"]) == ("cannot_tell", ["too_few_seeds"])


def test_the_report_has_the_files_that_the_manual_names(trained):
    tables = (
        "hypothesis-good-wins statistics-good-wins held-out-first familiar-first categories-first-words cost-by-arm"
    )
    figures = "hypothesis-good-wins scores-first"
    wanted = {
        *["index.html", "status.html", "methods.txt", "methods.tex", "references.bib"],
        *(f"tables/{name}.{end}" for name in tables.split() for end in ["tex", "md", "csv"]),
        *(f"figures/{name}.{end}" for name in figures.split() for end in ["pdf", "png", "column.pdf"]),
    }
    assert wanted - set(trained.contents("results/known/report")) == set()
    assert (trained / "results/known/basis.txt").read_text().strip()


def test_a_report_on_trained_models_has_curves_and_tuning(trained_copy):
    trained_copy.heldout("report", "wide.yaml")
    wanted = {"figures/curves-first.pdf", "figures/loss-first.pdf", "tables/tuning-first.csv"}
    assert wanted - set(trained_copy.contents("results/wide/report")) == set()


def test_a_table_for_a_paper_gives_each_number_a_column(trained):
    (row,) = trained.rows("results/known/report/tables/held-out-first.csv")
    assert picked([row], "test") == [("words",)]
    assert [row["good: mean"], row["good: SD"], row["good: n"], row["poor: mean"]] == ["0.900", "0.100", "3", "0.200"]
    (row,) = trained.rows("results/known/report/tables/hypothesis-good-wins.csv")
    assert float(row["difference"]) == 0.7
    assert (row["95% interval: from"], row["95% interval: to"]) == ("0.473", "0.927")
    assert r"\toprule" in (trained / "results/known/report/tables/hypothesis-good-wins.tex").read_text()
