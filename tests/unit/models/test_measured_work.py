"""Kit use, and the FLOPs of users' modules."""

import numpy as np
import pytest
import torch
from support import ROOT
from support.modules import loops, trainer_of
from support.trainer import Trainer

from heldout.scoring.prediction import predict
from heldout.store.results import Result, read_result


def test_one_part_with_all_the_weight_has_perplexity_one(tmp_path):
    trainer = Trainer(tmp_path, arms__sparse__front_end={"kind": "static"})
    model = trainer.fresh().model
    with torch.no_grad():
        model.front_end.scores.weight[:, 0] = 30
    statistics = predict(model, trainer.run, trainer.sets["familiar"], np.arange(60), lambda: None).statistics
    shown = trainer.run.shown(statistics)
    assert (shown["parts_used"], shown["kit_perplexity"], shown["collapsed"]) == (1, pytest.approx(1), True)


def test_new_runs_count_weights_and_stored_ones_keep_their_picks(finished):
    new = read_result(finished.store, finished.study.runs[-1].id)
    assert {new.run.shown(made.statistics)["kit_use_by"] for made in (new, new.curve[-1])} == {"weights"}
    stored = map(Result.read, ROOT.glob("tests/fixtures/format-1/results/runs/*/result.json"))
    assert {result.run.shown(result.statistics)["kit_use_by"] for result in stored if result.statistics} == {"picks"}


def flops(trainer):
    stepper = trainer.stepper()
    for step in range(6):
        stepper.take(step)
    return stepper.state.history.flops


LAYER = "self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)"
LOOPED = {"depth": {"kind": "abbie_c", "head": 0, "tail": 0, "passes": 3}}


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    ("module", "init", "built_in"),
    [
        (("depth", *loops(1)), "", {}),
        (("depth", *loops(3)), "", LOOPED),
        (("front_end", "return x"), "", {}),
        (("feed_forward", "return self.down(self.up(x).relu())"), LAYER, {}),
    ],
    ids=["depth", "looped depth", "front end", "feed-forward"],
)
def test_a_module_that_does_a_built_in_parts_work_has_its_flops(tmp_path, module, init, built_in, layers):
    own = flops(trainer_of(tmp_path, *module, init=init, model__layers=layers))
    assert own == pytest.approx(flops(Trainer(tmp_path, arms__sparse=built_in, model__layers=layers)), rel=0.01)


def test_a_depth_modules_calls_are_counted_at_each_step(tmp_path):
    trainer = trainer_of(tmp_path, "depth", *loops("getattr(self, 'times', 1)"))
    own, built_in = trainer.stepper(), Trainer(tmp_path, arms__sparse=LOOPED).stepper()
    own.state.model.depth.own.times = 3
    own.take(0), built_in.take(0)
    assert own.state.history.flops == pytest.approx(built_in.state.history.flops, rel=0.01)
