"""Pairs of readings of one batch that a sound model answers alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from heldout.batches.packed import Batch
from heldout.tasks.examples import random_stream

_SEPARATOR = 0  # in a data set's vocabulary
_ANSWERS_OF_A_WINDOW = 64  # the logits of all its tokens could take gigabytes
_DECODED_TOKENS = 8

Reading = list[tuple[Batch, Tensor]]  # batches, each with the answers whose logits are compared


@dataclass(frozen=True)
class Probe:
    one: Reading
    other: Reading
    reshapes: bool = False  # kernels then differ, and so does their rounding

    def sides(self, logits: Callable[[Batch], Tensor]) -> list[Callable[[], Tensor]]:
        def side(reading: Reading) -> Callable[[], Tensor]:
            return lambda: torch.cat([logits(batch)[kept] for batch, kept in reading])

        return [side(self.one), side(self.other)]


class Probes:
    """Only answers are watched, since an encoder may read the whole of its input."""

    def __init__(self, batch: Batch) -> None:
        self.random, self.device = random_stream(0), batch.tokens.device
        if batch.whole_rows:
            rows, length = batch.tokens.shape
            some = [row * length + self.random.permutation(length)[:_ANSWERS_OF_A_WINDOW] for row in range(rows)]
            kept = self._tensor(np.sort(np.concatenate(some)))
            batch = replace(batch, answers=batch.answers[kept], labels=batch.labels[kept])
        self.batch = batch
        self.tokens, self.positions, real, self.answers = (
            one.flatten().cpu().numpy() for one in (batch.tokens, batch.positions, batch.real, batch.answers)
        )
        self.example = np.cumsum((self.positions == 0) & real) - 1  # of each token
        self.count = int(self.example.max()) + 1
        self.free = real & ((self.tokens != _SEPARATOR) | batch.whole_rows)  # the separator tells where answers begin
        self.words = np.unique(self.tokens[self.free])

    def later_tokens(self, rounds: int) -> Iterator[Probe]:
        """Every example changes after one of its answers: first its first, then any."""
        for turn in range(rounds):
            places = (self.positions[self.answers[self._answers_of(one)]] for one in range(self.count))
            cuts = np.array([self.random.choice(own[: max(1, len(own) - 1) if turn else 1]) for own in places])
            yield self._changed(self.positions > cuts[self.example])

    def other_examples(self, rounds: int) -> Iterator[Probe]:
        """Some examples change whole. The first two rounds take every other one, so that all neighbours are tried."""
        for turn in range(rounds if self.count > 1 else 0):
            order = np.arange(self.count) if turn < 2 else self.random.permutation(self.count)
            yield self._changed(order[self.example] % 2 == turn % 2)

    def each_alone(self, most: int) -> Iterator[Probe]:
        """Examples in their batch, against the same in a batch of their own."""
        chosen = self._some(most)
        together = self._tensor(np.concatenate([self._answers_of(one) for one in chosen]))
        alone = [(batch, self._tensor(np.arange(len(batch.answers)))) for batch in map(self._alone, chosen)]
        yield Probe([(self.batch, together)], alone, reshapes=True)

    def decoding(self, most: int) -> Iterator[Probe]:
        """One pass over an example, against reading only as far as each answer, as decoding does."""
        for one in self._some(most):
            size = len(self._answers_of(one))
            steps = np.unique(np.linspace(0, size - 1, _DECODED_TOKENS).round().astype(np.int64))
            stepwise = [(self._alone(one, step + 1), self._tensor(np.array([step]))) for step in steps]
            yield Probe([(self._alone(one), self._tensor(steps))], stepwise, reshapes=True)

    def apart(self, most: int) -> Iterator["Probes"]:
        return (Probes(self._alone(one)) if not self.batch.whole_rows else self._row(one) for one in self._some(most))

    def _row(self, example: int) -> "Probes":
        alone = self._alone(example)
        return Probes(replace(alone, answers=alone.positions[0], labels=alone.tokens[0]))

    def _some(self, most: int) -> list[int]:
        return [int(one) for one in self.random.permutation(self.count)[:most]]

    def _answers_of(self, example: int) -> np.ndarray:
        return np.flatnonzero(self.example[self.answers] == example)

    def _changed(self, where: np.ndarray) -> Probe:
        shifts = self.random.randint(1, max(2, len(self.words)), len(self.tokens))
        others = self.words[(np.searchsorted(self.words, self.tokens) + shifts) % len(self.words)]
        tokens = self._tensor(np.where(where & self.free, others, self.tokens)).view(self.batch.tokens.shape)
        kept = self._tensor(np.flatnonzero(~where[self.answers]))
        return Probe([(self.batch, kept)], [(replace(self.batch, tokens=tokens), kept)])

    def _alone(self, example: int, answers: int | None = None) -> Batch:
        """With `answers`, it ends at the last of that many."""
        own = self._answers_of(example)[:answers]
        places = self.positions[self.answers[own]]
        start = self.answers[own[0]] - places[0]
        length = self.batch.tokens.shape[1] if self.batch.whole_rows and answers is None else places[-1] + 1
        tokens, positions = self._tensor(self.tokens[start : start + length]), self._tensor(np.arange(length))
        labels, real = self.batch.labels[self._tensor(own)], positions[None] >= 0
        return Batch(tokens[None], positions[None], real, self._tensor(places), labels, self.batch.whole_rows)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)
