"""Keep the best checkpoints of a run, on familiar data and on a share of the held-out set."""

from collections.abc import Callable

import numpy as np
import torch

from heldout.batches.sets import Sets
from heldout.scoring.prediction import predict
from heldout.study.runs import RunSettings
from heldout.tasks.examples import validation_split
from heldout.training.state import TrainState


@torch.no_grad()
def validate(state: TrainState, run: RunSettings, sets: Sets, between: Callable[[], None] = lambda: None) -> None:
    """A tie goes to the later checkpoint."""
    share, _ = validation_split(len(sets["held_out"]), run.train.validation_share, run.data.data_seed)
    for name, rows in (("familiar", range(len(sets["familiar"]))), ("held_out", share)):
        score = predict(state.model, run, sets[name], np.array(rows, np.int64), between).score
        choice = f"best_{name}"
        if score is not None and score >= state.history.best.get(choice, (0, 0.0))[1]:
            state.history.best[choice] = state.history.step, score
            for key, value in state.model.state_dict().items():
                state.best[choice][key].copy_(value)
    state.model.train()
