"""Examples as token ids, the order that they are drawn in, and their packing into rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heldout.models.attention import Layout
from heldout.tasks.examples import END, SEPARATOR, Examples, random_stream

Indices = NDArray[np.int64]

_SHORTEST_ROW = 32  # shorter rows pack badly; longer ones only make attention dearer
_SCORING_TOKENS = 8192


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows, length]
    positions: Tensor
    real: Tensor
    answers: Tensor  # flat indices of the tokens with a loss, example by example
    labels: Tensor  # the next token at each of those
    whole_rows: bool = False

    def layout(self) -> Layout:
        return Layout(self.positions, self.real, whole_rows=self.whole_rows)


class Encoded:
    """Each example is input, separator, target, end. The model reads all but the end."""

    def __init__(self, examples: Examples, vocabulary: Sequence[str]) -> None:
        ids = {token: index for index, token in enumerate(vocabulary)}
        texts = (f"{given} {SEPARATOR} {target} {END}" for given, target, _ in examples.rows())
        self.tokens = np.fromiter((ids[token] for text in texts for token in text.split(" ")), np.int32)
        self.answer_lengths = np.array([target.count(" ") + 2 for target in examples.targets], np.int64)
        self.lengths = np.array([text.count(" ") + 1 for text in examples.inputs], np.int64) + self.answer_lengths
        self.starts = np.cumsum(self.lengths + 1) - (self.lengths + 1)

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, chosen: Indices, device: torch.device) -> Batch:
        lengths = self.lengths[chosen]
        row_length = max(int(lengths.max()), min(_SHORTEST_ROW, int(lengths.sum())))
        offsets, rows = pack(lengths.tolist(), row_length)
        positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        source = np.repeat(self.starts[chosen], lengths) + positions
        places = np.repeat(offsets, lengths) + positions
        has_loss = positions >= np.repeat(lengths - self.answer_lengths[chosen], lengths)
        grids = np.zeros((3, rows * row_length), np.int64)
        grids[0, places], grids[1, places], grids[2, places] = self.tokens[source], positions, 1
        scored = np.stack([places[has_loss], self.tokens[source[has_loss] + 1]])
        tokens, positions_, real = torch.from_numpy(grids).to(device, non_blocking=True).view(3, rows, -1)
        answers, labels = torch.from_numpy(scored).to(device, non_blocking=True)
        return Batch(tokens, positions_, real.bool(), answers, labels)

    def in_chunks(self, chosen: Indices) -> Iterator[Indices]:
        """`chosen` in groups of like length, each small enough to score at once."""
        ordered = chosen[np.argsort(self.lengths[chosen], kind="stable")]
        groups = np.cumsum(self.lengths[ordered]) // _SCORING_TOKENS
        yield from np.split(ordered, np.flatnonzero(np.diff(groups)) + 1) if len(ordered) else ()


def pack(lengths: Sequence[int], row_length: int) -> tuple[list[int], int]:
    """Each example's flat offset, and the number of rows: longest first, into the fullest row that fits."""
    offsets, rows = [0] * len(lengths), 0
    with_room: dict[int, list[int]] = defaultdict(list)  # by room left: the next free offset of each row
    rooms = 0  # bit n is set while some row has exactly n places left
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        if fitting := rooms >> length:
            room = length + (fitting & -fitting).bit_length() - 1
            offsets[index] = with_room[room].pop()
            if not with_room[room]:
                rooms ^= 1 << room
        else:
            room, offsets[index] = row_length, rows * row_length
            rows += 1
        with_room[room - length].append(offsets[index] + length)
        rooms |= 1 << (room - length)
    return offsets, rows


class BatchOrder:
    """Each pass over the data is a new shuffle. A step's batch follows from the seed and the step alone."""

    def __init__(self, examples: int, batch_size: int, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        self._epoch, self._shuffle = -1, np.arange(0)

    def at(self, step: int) -> Indices:
        begin, end, pieces = step * self.batch_size, (step + 1) * self.batch_size, []
        while begin < end:
            epoch, offset = divmod(begin, self.examples)
            if epoch != self._epoch:
                self._epoch, self._shuffle = epoch, random_stream(self.seed, epoch).permutation(self.examples)
            pieces.append(self._shuffle[offset : offset + end - begin])
            begin += len(pieces[-1])
        return np.concatenate(pieces)


class LengthOrder:
    """Fixed batches of like length, as fairseq makes them. Only their order changes from pass to pass."""

    def __init__(self, examples: Encoded, batch_tokens: int, seed: int) -> None:
        targets = examples.answer_lengths
        sources, shuffled = examples.lengths - targets + 1, random_stream(seed).permutation(len(examples))
        order = shuffled[np.lexsort((targets[shuffled], sources[shuffled]))]
        sides, begin = np.maximum(sources, targets)[order], 0
        self.batches: list[Indices] = []
        while begin < len(order):
            longest = np.maximum.accumulate(sides[begin : begin + batch_tokens])
            size = max(1, int((longest * np.arange(1, len(longest) + 1) <= batch_tokens).sum()))
            size -= size % 8 if size > 8 and begin + size < len(order) else 0
            self.batches.append(order[begin : begin + size])
            begin += size
        self.order = BatchOrder(len(self.batches), 1, seed)

    def at(self, step: int) -> Indices:
        return self.batches[int(self.order.at(step)[0])]
