"""One update. All that is random in it follows from the seed and the step, so a resumed run goes on unchanged."""

import copy
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.depths.recurrent import draw_passes
from heldout.models.sq.model import SqModel
from heldout.study.depths import Recurrent
from heldout.study.flops import Load, training_flops
from heldout.study.runs import RunSettings
from heldout.tasks.examples import random_stream
from heldout.training.batches import Batch, BatchOrder, Encoded, Indices, LengthOrder
from heldout.training.passes import loop_of
from heldout.training.prediction import precision
from heldout.training.schedule import learning_rate
from heldout.training.state import TrainState
from heldout.training.team import Team
from heldout.training.windows import Windows


class Objective(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, answer_weight: float = 1.0, extra_weight: float = 1.0) -> Tensor:
        logits, first = self.model(batch.tokens, batch.layout(), batch.answers)
        loss = F.cross_entropy(logits.float(), batch.labels) * answer_weight
        return loss if first.loss is None else loss + first.loss * extra_weight


class Stepper:
    def __init__(self, state: TrainState, run: RunSettings, examples: Encoded | Windows, team: Team) -> None:
        self.state, self.run, self.examples, self.team = state, run, examples, team
        self.order: BatchOrder | LengthOrder = BatchOrder(len(examples), run.train.batch_size, run.seed)
        if run.train.batch_tokens and isinstance(examples, Encoded):
            self.order = LengthOrder(examples, run.train.batch_tokens, run.seed)
        self.token_flops = self._counted_flops() if run.architecture or run.modules() else None
        self.objective = team.wrap(Objective(state.model))

    def take(self, step: int) -> None:
        state, run, chosen = self.state, self.run, self.order.at(step)
        passes = run.passes
        if isinstance(run.depth, Recurrent) and run.depth.sampled:
            passes = loop_of(state.model).passes = draw_passes(run.passes, random_stream(run.seed, step, 1))
        state.loss_sum += self.team.add_up(self._accumulate(chosen, step))
        state.optimizer.step(learning_rate(run.train, step))
        if isinstance(state.model, SqModel):
            state.model.after_step()
        if passes != run.passes:
            loop_of(state.model).passes = run.passes

        lengths, answers = self.examples.lengths[chosen], int(self.examples.answer_lengths[chosen].sum())
        load = Load(state.vocabulary, int(lengths.sum()), answers, int((lengths * (lengths + 1)).sum()) // 2)
        state.history.step = step + 1
        state.history.tokens += int(load.tokens)
        state.history.flops += self._flops(load, passes)

    def _flops(self, load: Load, passes: int) -> float:
        if self.token_flops is None:
            return training_flops(self.run, load, passes)
        # torch counts fused attention on some devices only, so that part always comes from the formula.
        attention = 0 if self.run.architecture else training_flops(self.run, Load(0, 0, 0, load.pairs), passes)
        return self.token_flops * load.tokens + attention

    def _counted_flops(self) -> float:
        """For a model with no formula: three times what torch counts going forward on a sample, per token."""
        from torch.utils.flop_counter import FlopCounterMode

        sample = next(self.examples.in_chunks(random_stream(0).permutation(len(self.examples))[:32]))
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            Objective(copy.deepcopy(self.state.model))(self.examples.batch(sample, self.state.loss_sum.device))
        counts = counter.get_flop_counts()["Global"]
        return (
            3
            * sum(int(n) for op, n in counts.items() if "attention" not in str(op))
            / int(self.examples.lengths[sample].sum())
        )

    def _accumulate(self, chosen: Indices, step: int) -> Tensor:
        """The gradient of the whole batch, however it is cut. Returns this rank's part of the loss."""
        device, team, answers = self.state.loss_sum.device, self.team, self.examples.answer_lengths
        pieces, total = np.array_split(chosen, self.run.train.pieces), torch.zeros((), device=device)
        own = range(team.rank, len(pieces), team.size)
        for index in own:
            _seed(device, (self.run.seed * 1_000_003 + step) * 1009 + index)
            share = float(answers[pieces[index]].sum() / answers[chosen].sum())
            with nullcontext() if index == own[-1] else team.unsynchronised(self.objective):
                with precision(self.run, device):
                    loss = self.objective(self.examples.batch(pieces[index], device), share, 1 / len(pieces))
                (loss * team.size if team.size > 1 else loss).backward()  # ranks' gradients are averaged
            total += loss.detach()
        return total


def _seed(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
