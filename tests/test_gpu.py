"""These need a GPU. `make gpu` runs them without conftest.py, so that they need no Snakemake."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import Project, line
from trainer import Trainer, every_front_end

from heldout.scoring.prediction import predict
from heldout.store.results import WEIGHTS, read_result

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZES = {"model__width": 64, "model__layers": 2, "train__batch_size": 64, "train__learning_rate": 1e-3}


@every_front_end
def test_the_gpu_trains_and_scores_as_the_cpu_does(tmp_path, front_end):
    found = []
    for device in ("cpu", "cuda"):
        trainer = Trainer(tmp_path, device, arms__sparse__front_end=front_end, train__steps=6, **SIZES)
        state = trainer.finish(trainer.fresh())
        made = predict(state.model, trainer.run, trainer.sets["familiar"], np.arange(60), lambda: None)
        found.append((state.history.curve[-1].loss, made.answers))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-3)
    assert sum(a == b for a, b in zip(found[0][1], found[1][1], strict=True)) >= 58


@pytest.mark.parametrize("front_end", [{"kind": "table"}, {"kind": "sparse", "refine": 2}], ids=str)
def test_replayed_graphs_train_as_eager_code_does_for_each_seed(tmp_path, front_end):
    for seed in (0, 1):
        changes = {"rounds__first__runs": [line(["sparse"], seeds=[seed])], "hypotheses": None, **SIZES}
        trainer = Trainer(tmp_path, "cuda", arms__sparse__front_end=front_end, train__precision="bf16", **changes)
        compiled, eager = (trainer.finish(trainer.fresh(), compile=asked).history for asked in (True, False))
        assert not compiled.warnings and compiled.compiled_steps >= 28
        assert [point.loss for point in compiled.curve] == pytest.approx([p.loss for p in eager.curve], rel=0.02)


@every_front_end
def test_a_step_never_waits_for_the_gpu(tmp_path, front_end):
    stepper = Trainer(tmp_path, "cuda", arms__sparse__front_end=front_end, train__precision="bf16").stepper()
    stepper.take(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.take(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stepper.state.loss_sum.isfinite()


def test_deterministic_runs_repeat_bit_for_bit_through_the_pool(tmp_path):
    weights = []
    for name in ("once", "again"):
        project = Project(tmp_path / name)
        project.write(train__deterministic=True, train__precision="bf16", **SIZES)
        project.train(device="cuda")
        results = [read_result(project.store, run.id) for run in project.study.runs]
        assert {one.provenance[-1].device for one in results} == {"cuda"}
        weights.append([load_file(one.path(project.store, WEIGHTS)) for one in results])
    torch.testing.assert_close(*weights, rtol=0, atol=0)
