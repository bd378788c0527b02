"""What a user's own code may call, and what heldout gives it."""

import json
import sys
from pathlib import Path

import pytest
import torch

import heldout


def test_load_scores_gives_the_table_of_scores_csv(trained):
    with trained.entered():
        scores = heldout.load_scores("known.yaml", results="results")
    assert list(scores.columns) == trained.columns("results/known/scores.csv")
    assert scores.groupby("arm").held_out.mean().to_dict() == pytest.approx({"good": 0.9, "poor": 0.2})


def test_load_predictions_gives_each_runs_answers(trained):
    with trained.entered():
        every = heldout.load_predictions("known.yaml", test="words")
        one = heldout.load_predictions("known.yaml", test="words", arm="poor", seed=1)
        familiar = heldout.load_predictions("known.yaml", test="words", split="familiar")
    assert set(every.columns) >= {"round", "test", "arm", "seed", "run_id"}
    assert (len(every), len(one), len(familiar)) == (60, 10, 24)
    assert one[["input", "target", "answer", "category", "right"]].to_numpy().tolist()[1:3] == [
        ["a b d", "d b a", "d b a", "early", True],
        ["a b e", "e b a", "a", "early", False],
    ]


def test_a_loaded_model_answers_as_it_did_when_it_was_scored(trained):
    with trained.entered():
        model = heldout.load_model(heldout.load_scores("own.yaml").run_id[0], results="results")
        right = heldout.load_predictions("own.yaml", test="last").query("right")
    assert len(right) >= 15
    assert [model.answer(text) for text in right.input] == list(right.target)
    assert isinstance(model.module, torch.nn.Module)
    (row,) = trained.rows("results/own/scores.csv")
    assert sum(weight.numel() for weight in model.module.parameters()) == int(row["parameters"])
    assert {weight.device.type for weight in model.module.parameters()} == {"cpu"}
    assert (model.settings.model.width, model.settings.train.steps) == (16, 60)
    assert set(model.vocabulary) >= set("abcdABCD")


@pytest.mark.parametrize("load", [heldout.load_scores, heldout.load_model])
def test_a_mistake_raises_heldout_error(trained, load):
    with trained.entered(), pytest.raises(heldout.HeldoutError, match="absent"):
        load("absent", results="results")


def test_add_loss_and_log_do_nothing_outside_a_forward_pass():
    assert heldout.add_loss("name", torch.ones(())) is None
    assert heldout.log("name", torch.ones(3)) is None


@pytest.fixture
def last_point(trained):
    return {row["name"]: float(row["value"]) for row in trained.rows("results/own/curves.csv") if row["step"] == "60"}


def test_losses_add_up_over_passes_and_join_the_training_loss(last_point):
    """own_depth.py runs the layer twice, each adding 0.25, and the front end's FirstVectors has a loss of 100."""
    assert last_point["loss/penalty"] == pytest.approx(0.5)
    assert 100.5 <= last_point["loss"] < 103


def test_build_gets_the_settings_and_the_layers_number(last_point):
    assert (last_point["hidden"], last_point["layer_from_one"]) == (24, 1)


@pytest.mark.parametrize("name", ["positions_count_what_is_visible", "share_of_real", "share_of_all"])
def test_the_layout_says_where_the_examples_are(last_point, name):
    assert last_point[name] == pytest.approx(1)


def test_a_task_in_a_file_gets_its_settings_and_gives_categories(trained):
    (row,) = trained.rows("results/own/scores.csv")
    assert (row["familiar_examples"], row["held_out_examples"]) == ("20", "30")
    assert "length 5" in {row["name"] for row in trained.rows("results/own/categories.csv")}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["own_mixer.py", "own_helper.py", "own_task.py"])
def test_an_edit_to_a_users_file_makes_a_new_run(trained_copy, file):
    assert trained_copy.heldout("status", "own.yaml", "--json").json()["remaining"] == 0
    with (trained_copy / file).open("a") as source:
        source.write("EDITED = True\n")
    assert trained_copy.heldout("status", "own.yaml", "--json").json()["remaining"] == 1


def test_a_command_gets_its_placeholders_files_and_environment(trained):
    rows = trained.rows("results/known/scores.csv")
    (run,) = [row["run_id"] for row in rows if (row["arm"], row["seed"]) == ("good", "2")]
    given = json.loads((trained / f"results/runs/{run}/output/given.json").read_text())
    for name in ["train", "familiar", "held_out"]:
        assert given["tables"][name] == [row.split("\t") for row in (trained / f"{name}.tsv").read_text().splitlines()]
    assert (given["seed"], given["filled"], given["setup"]) == ("2", "seed 2", "yes")
    assert given["note"] == "named under files\n"
    assert Path(given["study"]).samefile(trained.path)
    assert Path(given["python"]).samefile(sys.executable)
