"""Text as examples: windows of memory-mapped shards, each with the token after it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from heldout.batches.packed import Batch, Indices, Shape, send
from heldout.data.datasets import DataSet
from heldout.store.layout import Store
from heldout.tasks.examples import random_stream
from heldout.tasks.text import Text

_SCORING_TOKENS = 4096


class Windows:
    def __init__(self, folder: Path, dataset: DataSet, name: str) -> None:
        """The familiar set is a sample of train, as large as the held-out set."""
        settings, stem = dataset.settings, "held_out" if name == "held_out" else "train"
        assert isinstance(settings, Text)
        self.context = settings.context
        self.shards = [
            np.memmap(folder / f, settings.token_type, "r") for f in sorted(dataset.checksums) if f.startswith(stem)
        ]
        self.firsts = np.cumsum([0, *((len(shard) - 1) // self.context for shard in self.shards)])
        self.numbers = np.arange(self.firsts[-1])
        if name != "train":
            size = min(dataset.full_sizes[name], settings.max_scored or len(self.numbers))
            self.numbers = np.sort(random_stream(settings.data_seed).permutation(self.numbers)[:size])
        self.lengths = self.answer_lengths = np.broadcast_to(np.int64(self.context), self.numbers.shape)

    def __len__(self) -> int:
        return len(self.numbers)

    def batch(self, chosen: Indices, device: torch.device, shape: Shape | None = None) -> Batch:
        """Windows are all alike, so none is padded to `shape`."""
        shards = np.searchsorted(self.firsts, self.numbers[chosen], side="right") - 1
        starts = (self.numbers[chosen] - self.firsts[shards]) * self.context
        rows = [
            self.shards[shard][start : start + self.context + 1] for shard, start in zip(shards, starts, strict=True)
        ]
        window = send(np.array(rows, np.int64), device)
        tokens, labels = window[:, :-1], window[:, 1:].flatten()
        positions = torch.arange(self.context, device=device).expand_as(tokens)
        answers = torch.arange(len(labels), device=device)
        return Batch(tokens, positions, positions >= 0, answers, labels, whole_rows=True)

    def shape_for(self, sample: Sequence[Indices]) -> Shape:
        return Shape(len(sample[0]), self.context, len(sample[0]) * self.context)

    def in_chunks(self, chosen: Indices) -> Iterator[Indices]:
        size = max(1, _SCORING_TOKENS // self.context)
        return (chosen[begin : begin + size] for begin in range(0, len(chosen), size))

    def judge(self, logits: Tensor, labels: Tensor, lengths: Indices) -> tuple[list[list[Any]], float]:
        """For each window, its summed loss and the number of its tokens that were the top choice."""
        losses = F.cross_entropy(logits, labels, reduction="none").view(len(lengths), -1).double().sum(1).tolist()
        tops = (logits.argmax(-1) == labels).view(len(lengths), -1).sum(1).tolist()
        return [list(pair) for pair in zip(losses, tops, strict=True)], sum(tops) / int(lengths[0])


def load(store: Store, dataset: DataSet, name: str) -> Windows:
    return Windows(store.data(dataset.id), dataset, name)
