"""The form in which a step's examples reach the model. Every form gives the same gradient, within rounding."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from heldout.batches.labelled import Labelled
from heldout.batches.packed import Batch, Encoded, Indices, Shape
from heldout.batches.windows import Windows
from heldout.models.attention import Sizes
from heldout.models.mixers.attention import Attention
from heldout.models.ragged import Ragged
from heldout.models.stack import Block
from heldout.models.transformer import Transformer, device_of
from heldout.study.runs import RunSettings

_SHORTEST_WHOLE_ROW = 32  # shorter examples are packed
_LONGEST_RAGGED = 256  # tokens in an example; above it, the scores kept for the backward pass take too much memory
_MOST_SHARED = 16  # tokens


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
        fits = not shape and self.is_ragged and examples.lengths[chosen].max() <= _LONGEST_RAGGED
        if fits and isinstance(examples, Encoded):
            return ragged_batch(examples, chosen)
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


def ragged_batch(examples: Encoded, chosen: Indices) -> Batch:
    """With no padding, for a CPU. Examples that begin alike share those tokens, whose states are the same."""
    chosen = chosen[np.argsort(-examples.lengths[chosen], kind="stable")]
    lengths = examples.lengths[chosen]
    columns = np.arange(lengths[0])
    real = columns < lengths[:, None]
    sources = np.where(real, examples.starts[chosen, None] + columns, 0)  # [examples, longest]
    tokens = np.where(real, examples.tokens[sources], -1).astype(np.int64)
    owners = np.arange(len(chosen))[:, None].repeat(len(columns), 1)
    owners[:, :_MOST_SHARED] = _owners(tokens[:, :_MOST_SHARED])
    owns = real & (owners == np.arange(len(chosen))[:, None])
    places = (owns.cumsum().reshape(owns.shape) - 1)[owners, columns] * real
    answers, labels = examples.answers_among(chosen, sources[real], real.nonzero()[1])
    row, positions = torch.from_numpy(tokens[owns])[None], torch.from_numpy(owns.nonzero()[1].copy())[None]
    return Batch(
        *(row, positions, positions >= 0, torch.from_numpy(places[real][answers])),
        labels=torch.from_numpy(examples.tokens[labels].astype(np.int64)),
        ragged=Ragged(places, owns, lengths),
    )


def _owners(tokens: Indices) -> Indices:
    """For each token, one of the examples that are the same as its own up to there."""
    order = np.lexsort(tokens.T[::-1])
    differs = np.ones(tokens.shape, bool)
    differs[1:] = np.logical_or.accumulate(tokens[order[1:]] != tokens[order[:-1]], 1)
    owners = np.empty_like(tokens)
    owners[order] = order[np.maximum.accumulate(differs * np.arange(len(order))[:, None], 0)]
    return owners
