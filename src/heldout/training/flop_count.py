"""The useful FLOPs of a training step: by formula, or else from what torch counts going forward on a sample."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from heldout.batches.packed import Batch, Encoded, Shape
from heldout.batches.windows import Windows
from heldout.models.depths import OwnDepth
from heldout.models.transformer import Transformer, device_of
from heldout.models.weights import seeded_everywhere
from heldout.scoring.prediction import precision
from heldout.specs.at import At
from heldout.specs.cost import Load
from heldout.study.runs import RunSettings
from heldout.tasks.examples import random_stream
from heldout.training.objective import losses

_SAMPLE_TOKENS = 256


class _Call(NamedTuple):
    layer: int
    share: float  # of the batch's tokens
    times: int  # its forward cost: 3, or 1 if no gradient comes back


class _Calls:
    """The blocks that a depth module calls in training. They may differ from step to step."""

    def __init__(self, model: Transformer) -> None:
        self.forwards: list[list[_Call]] = []  # one for each time that the model is run
        self.size = 0  # of the state, while the depth module runs
        model.depth.register_forward_pre_hook(self._begin())
        model.depth.register_forward_hook(lambda *_: setattr(self, "size", 0))
        for layer, block in enumerate(model.stack.blocks):
            block.register_forward_hook(self._record(layer))

    def _begin(self) -> Callable[..., None]:
        def hook(depth: nn.Module, given: tuple[Any, ...]) -> None:
            if depth.training:
                self.size = given[1].numel()
                self.forwards.append([])

        return hook

    def _record(self, layer: int) -> Callable[..., None]:
        def hook(block: nn.Module, given: Any, state: Tensor) -> None:
            if self.size:
                self.forwards[-1].append(_Call(layer, state.numel() / self.size, 3 if state.requires_grad else 1))

        return hook

    def take(self) -> list[list[_Call]]:
        taken, self.forwards = self.forwards, []
        return taken


class FlopCount:
    def __init__(self, run: RunSettings, model: nn.Module, examples: Encoded | Windows) -> None:
        self.run, self.has_formula = run, all(part.has_formula for part in run.parts().values())
        self.per_batch = self.per_token = self.per_answer = 0.0  # going forward
        self.blocks: list[tuple[float, float]] = []  # for a depth module: per token, and of that what only answers need
        self.sampled: list[list[_Call]] = []
        self.calls: _Calls | None = None
        if not self.has_formula:
            sample = copy.deepcopy(model).train()
            with torch.no_grad(), precision(run, device_of(model)):
                if isinstance(sample, Transformer):
                    self._fit(sample, examples)
                else:
                    self.per_token = _per_token(sample, examples)

    def follow(self, model: nn.Module) -> None:
        """Count a depth module's calls at each step, not those of the sample. Compiled code cannot be followed."""
        if self.blocks and isinstance(model, Transformer):
            self.calls = _Calls(model)

    def of(self, load: Load, at: At) -> float:
        cost = self.run.run_at(at).cost(load)
        if self.has_formula:
            return cost.training_flops
        # torch counts fused attention on some devices only, so that part always comes from the formula.
        attention = cost.attention_flops
        own = self.per_batch * self.run.train.pieces + self.per_token * load.tokens + self.per_answer * load.answers
        if not self.blocks:
            return 3 * own + attention
        taken = (self.calls and self.calls.take()) or self.sampled
        return 3 * own + sum(self._of_calls(calls, load, attention) for calls in taken) / len(taken)

    def _of_calls(self, calls: list[_Call], load: Load, attention: float) -> float:
        """As in the built-in schemes, a last block that runs once is of use for the answers alone."""
        mixing = attention / 3 / len(self.blocks)
        total = sum(call.times * call.share * (self.blocks[call.layer][0] * load.tokens + mixing) for call in calls)
        if calls and [call.layer for call in calls].count((last := calls[-1]).layer) == 1:
            total -= last.times * last.share * self.blocks[last.layer][1] * (load.tokens - load.answers)
        return total

    def _fit(self, model: Transformer, examples: Encoded | Windows) -> None:
        """On examples of one length, one to a row, so that neither padding nor packing is counted."""
        order = random_stream(0).permutation(len(examples))[:1000]
        length = int(np.sort(examples.lengths[order])[len(order) // 2])
        chosen = order[examples.lengths[order] == length][: max(1, _SAMPLE_TOKENS // length)]
        once, twice = (
            examples.batch(rows, device_of(model), Shape(len(rows), length, int(examples.answer_lengths[rows].sum())))
            for rows in (chosen, np.tile(chosen, 2))
        )
        calls = _Calls(model) if isinstance(model.depth, OwnDepth) else None
        if calls:
            self.blocks = [self._of_block(block, once) for block in model.stack.blocks]

        def outside_blocks(batch: Batch) -> float:
            total = _counted(lambda: losses(model, batch))
            self.sampled = [[call._replace(times=3) for call in made] for made in calls.take()] if calls else []
            shares = (call.share * self.blocks[call.layer][0] for made in self.sampled for call in made)
            return total - sum(shares) * batch.tokens.numel()

        half = len(twice.answers) // 2
        fewer = replace(twice, answers=twice.answers[:half], labels=twice.labels[:half])
        small, large, with_fewer = map(outside_blocks, (once, twice, fewer))
        self.per_batch, self.per_answer = max(0, 2 * small - large), (large - with_fewer) / half
        self.per_token = (large - self.per_batch - 2 * half * self.per_answer) / twice.tokens.numel()

    def _of_block(self, block: nn.Module, batch: Batch) -> tuple[float, float]:
        tokens = batch.tokens.numel()
        x = torch.randn(*batch.tokens.shape, self.run.model.width, device=batch.tokens.device)
        some = torch.arange(tokens // 2, device=x.device)
        whole, part = _counted(lambda: block(x, batch.layout())), _counted(lambda: block(x, batch.layout(), some))
        return whole / tokens, (whole - part) / (tokens - len(some))


def _per_token(model: nn.Module, examples: Encoded | Windows) -> float:
    sample = next(examples.in_chunks(random_stream(0).permutation(len(examples))[:32]))
    tokens = int(examples.lengths[sample].sum())
    unpadded = Shape(1, tokens, int(examples.answer_lengths[sample].sum()))
    return _counted(lambda: losses(model, examples.batch(sample, device_of(model), unpadded))) / tokens


def _counted(forward: Callable[[], object]) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    with seeded_everywhere(0, "counting"), FlopCounterMode(display=False) as counter:
        forward()
    return sum(int(n) for op, n in counter.get_flop_counts().get("Global", {}).items() if "attention" not in str(op))
