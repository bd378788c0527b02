"""The useful FLOPs of a training step."""

import copy

import torch
from torch import nn

from heldout.batches.packed import Encoded, Shape
from heldout.batches.windows import Windows
from heldout.models.transformer import device_of
from heldout.specs.flops import Load, training_flops
from heldout.study.runs import RunSettings
from heldout.tasks.examples import random_stream
from heldout.training.objective import losses


class FlopCount:
    def __init__(self, run: RunSettings, model: nn.Module, examples: Encoded | Windows) -> None:
        self.run = run
        has_formula = all(part.has_formula for part in run.parts().values())
        self.per_token = None if has_formula else _counted(model, examples)

    def of(self, load: Load, passes: int) -> float:
        if self.per_token is None:
            return training_flops(self.run, load, passes)
        # torch counts fused attention on some devices only, so that part always comes from the formula.
        attention = training_flops(self.run, Load(0, 0, 0, load.pairs), passes) * self.run.learner.has_blocks
        return self.per_token * load.tokens + attention


def _counted(model: nn.Module, examples: Encoded | Windows) -> float:
    """For a model with no formula: three times what torch counts going forward on a sample, per token."""
    from torch.utils.flop_counter import FlopCounterMode

    sample = next(examples.in_chunks(random_stream(0).permutation(len(examples))[:32]))
    tokens = int(examples.lengths[sample].sum())
    unpadded = Shape(1, tokens, int(examples.answer_lengths[sample].sum()))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        losses(copy.deepcopy(model), examples.batch(sample, device_of(model), unpadded))
    forward = sum(int(n) for op, n in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))
    return 3 * forward / tokens
