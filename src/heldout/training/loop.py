"""The one training loop."""

import math
import time
from collections.abc import Callable

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from heldout.models.transformer import Transformer
from heldout.store.results import CurvePoint
from heldout.study.model import TrainSettings
from heldout.study.runs import RunSettings
from heldout.study.schema import Recording
from heldout.tasks.examples import SCORED_SETS, random_stream
from heldout.training.batches import Batch, BatchOrder, Encoded
from heldout.training.prediction import Diverged, precision, predict
from heldout.training.state import TrainState

_CHECK_LOSS_EVERY = 100  # reading the loss makes the host wait for the device


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Linear warm-up, a level stretch, then linear decay. `step` counts from 0."""
    warming = (step + 1) / max(settings.warmup_steps, 1)
    decaying = (settings.steps - step) / max(settings.decay_share * settings.steps, 1)
    return settings.learning_rate * min(warming, 1, decaying)


def batch_loss(model: Transformer, batch: Batch) -> Tensor:
    logits, first = model(batch.tokens, batch.layout(), batch.answers)
    loss = F.cross_entropy(logits, batch.labels)
    return loss if first.loss is None else loss + first.loss


def train(
    state: TrainState, run: RunSettings, sets: dict[str, Encoded], record: Recording, between: Callable[[], None]
) -> None:
    """Train to the last step. `between` is called before each step, when the state is fit to be saved."""
    examples, history, steps = sets["train"], state.history, run.train.steps
    order = BatchOrder(len(examples), run.train.batch_size, run.seed)
    curve_steps = {math.ceil(steps * point / record.curve_points) for point in range(1, record.curve_points + 1)}
    state.model.train()
    while history.step < steps:
        between()
        began = time.monotonic()
        chosen = order.at(history.step)
        _step(state, run, examples.batch(chosen, state.loss_sum.device))
        lengths = examples.lengths[chosen]
        history.step += 1
        history.tokens += int(lengths.sum())
        history.answers += int(examples.answer_lengths[chosen].sum())
        history.pairs += int((lengths * (lengths + 1)).sum()) // 2
        on_curve = history.step in curve_steps
        if (on_curve or history.step % _CHECK_LOSS_EVERY == 0) and not state.loss_sum.isfinite():
            raise Diverged
        history.seconds += time.monotonic() - began
        if on_curve:
            _add_curve_point(state, run, sets, record.curve_examples)


def _step(state: TrainState, run: RunSettings, batch: Batch) -> None:
    with precision(run, batch.tokens.device):
        loss = batch_loss(state.model, batch)
    loss.backward()
    state.optimizer.step(learning_rate(run.train, state.history.step))
    state.loss_sum += loss.detach()


def _add_curve_point(state: TrainState, run: RunSettings, sets: dict[str, Encoded], size: int) -> None:
    history = state.history
    samples = {name: np.sort(random_stream(0).permutation(len(sets[name]))[:size]) for name in SCORED_SETS}
    familiar, held_out = (predict(state.model, run, sets[n], samples[n], lambda: None) for n in SCORED_SETS)
    since = history.step - (history.curve[-1].step if history.curve else 0)
    history.curve.append(
        CurvePoint(
            step=history.step,
            loss=float(state.loss_sum) / since,
            familiar=familiar.score,
            held_out=held_out.score,
            kit=familiar.kit or held_out.kit,
        )
    )
    state.loss_sum.zero_()
    state.model.train()
