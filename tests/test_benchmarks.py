"""The baselines must do the same work as heldout, or the ratios would mean nothing. Nothing here is timed."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, line
from trainer import Trainer

from benchmarks.padded import Padded, greedy_score
from benchmarks.training import padded_like
from heldout.scoring.prediction import predict

TABLE = {"rounds__first__runs": [line()], "hypotheses": None, "model__layers": 2}


def test_the_padded_loop_makes_the_same_updates(tmp_path):
    ours = Trainer(tmp_path, **TABLE).stepper()
    theirs = padded_like(ours)
    for step in range(8):
        ours.take(step)
        theirs.take(step)
    torch.testing.assert_close(*(list(m.parameters()) for m in (ours.state.model, theirs.model)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("cached", [False, True])
def test_batched_decoding_gives_the_same_score(tmp_path, cached):
    trainer = Trainer(tmp_path, model__width=32, train__steps=200, train__batch_size=32, **TABLE)
    model, examples, chosen = trainer.finish(trainer.fresh()).model, trainer.sets["train"], np.arange(200)
    score = predict(model, trainer.run, examples, chosen, lambda: None).score
    assert 0.05 < score < 0.99 and greedy_score(Padded(model, trainer.run), examples, chosen, cached) == score


def test_the_gpu_benchmark_needs_only_light_dependencies(project):
    project.write(arms__sparse__front_end__refine=1)
    heavy = ["snakemake", "submitit", "pandas", "matplotlib", "scipy", "jinja2", "typer", "rich", "pooch"]
    code = f"import sys; sys.modules |= dict.fromkeys({heavy}); sys.path += ['tests']; import test_gpu, benchmarks.gpu"
    command = [sys.executable, "-c", f"{code}; benchmarks.gpu.main()", "--device=cpu", f"--study={project.study_file}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "| roles, sparse |" in done.stdout and "node-hours on nodes of 4" in done.stdout, done.stderr
