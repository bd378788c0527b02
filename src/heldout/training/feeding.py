"""The form in which a step's examples reach the model. Every form gives the same gradient, within rounding."""

from dataclasses import replace

import torch
from torch import nn

from heldout.batches import ragged
from heldout.batches.labelled import Labelled
from heldout.batches.packed import Batch, Encoded, Indices, Shape
from heldout.batches.windows import Windows
from heldout.models.attention import Sizes
from heldout.models.mixers.attention import Attention
from heldout.models.stack import Block
from heldout.models.transformer import Transformer, device_of
from heldout.study.runs import RunSettings

_SHORTEST_WHOLE_ROW = 32  # shorter examples are packed


class Feed:
    def __init__(self, run: RunSettings, model: nn.Module, examples: Encoded | Windows) -> None:
        self.examples, self.device = examples, device_of(model)
        self.is_built_in = type(examples) in (Encoded, Labelled)  # an outside task may make batches in its own way
        longest = int(examples.lengths.max())
        self.is_uniform = longest == examples.lengths.min() and longest >= _SHORTEST_WHOLE_ROW
        # What a model draws at random depends on the shape of its batch, so such a model keeps its rows.
        suits = run.can_compile and run.train.precision == "float32" and needs_no_mask(run, model)
        # A user's optimizer may hook into the layers.
        suits = suits and not run.train.optimizer.is_own_code() and self.is_built_in
        self.is_ragged = bool(suits) and self.device.type == "cpu" and not self.is_uniform

    def batch(self, chosen: Indices, shape: Shape | None = None) -> Batch:
        examples = self.examples
        fits = not shape and self.is_ragged and examples.lengths[chosen].max() <= ragged.LONGEST
        if fits and isinstance(examples, Encoded):
            return ragged.ragged_batch(examples, chosen)
        batch = examples.batch(chosen, self.device, shape)
        if self.is_built_in and not shape:
            batch = replace(batch, sizes=Sizes(examples.lengths[chosen], examples.answer_lengths[chosen]))
        is_full = self.is_uniform and batch.tokens.shape == (len(chosen), examples.lengths[0])
        return replace(batch, whole_rows=True) if is_full else batch


def needs_no_mask(run: RunSettings, model: nn.Module) -> bool:
    """Whether its tokens meet only in plain causal attention."""
    if not isinstance(model, Transformer) or run.modules():
        return False
    mixers = [block.attention if isinstance(block, Block) else None for block in model.stack.blocks]
    return all(isinstance(mixer, Attention) and mixer.is_plain() for mixer in mixers)


def choose_attention_kernels(run: RunSettings, model: nn.Module, examples: Encoded | Windows) -> None:
    """cuDNN's is taken only where there is no mask: see `worker.runtime.prepare_run`."""
    torch.backends.cuda.enable_cudnn_sdp(isinstance(examples, Windows) and needs_no_mask(run, model))
