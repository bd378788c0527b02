"""A model's answers: all of a set in one pass each, or one whole answer by free decoding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.attention import Cache, Layout
from heldout.models.outputs import FirstVectors
from heldout.models.transformer import device_of
from heldout.study.runs import RunSettings
from heldout.training.batches import Encoded, Indices
from heldout.training.windows import Windows

Sets = Mapping[str, Encoded | Windows]


class Diverged(Exception):
    """The loss or the logits are no longer finite."""


@dataclass(frozen=True)
class Predictions:
    answers: list[list[Any]]
    score: float | None
    statistics: dict[str, float]


def precision(run: RunSettings, device: torch.device) -> torch.autocast:
    caches = run.depth.always_has_gradient
    return torch.autocast(device.type, torch.bfloat16, run.train.precision == "bfloat16", cache_enabled=caches)


@torch.no_grad()
def predict(
    model: nn.Module, run: RunSettings, examples: Encoded | Windows, chosen: Indices, between: Callable[[], None]
) -> Predictions:
    """`between` is called before each batch, and may raise to stop."""
    model.eval()
    device, judge = device_of(model), _text_losses if isinstance(examples, Windows) else _greedy_prefixes
    answers: dict[int, list[Any]] = {}
    totals: dict[str, Any] = {}
    right = 0.0
    for chunk in examples.in_chunks(chosen):
        between()
        batch = examples.batch(chunk, device)
        with precision(run, device):
            logits, extras = model(batch.tokens, batch.layout(), batch.answers)
        if not logits.isfinite().all():
            raise Diverged
        given, marks = judge(logits, batch.labels, examples.answer_lengths[chunk])
        answers.update(zip(chunk.tolist(), given, strict=True))
        right += marks
        totals = {name: totals.get(name, 0) + value.cpu().double().numpy() for name, value in extras.statistics.items()}
    score = right / len(chosen) if len(chosen) else None
    statistics = {k: v for part in run.parts().values() if totals for k, v in part.summary(totals).items()}
    return Predictions([answers[index] for index in chosen.tolist()], score, statistics)


def _greedy_prefixes(logits: Tensor, labels: Tensor, lengths: Indices) -> tuple[list[list[Any]], float]:
    """Greedy decoding is right if and only if every choice is right given the true prefix.

    So one pass over the true answers gives each greedy answer up to and including its first wrong token.
    """
    choices, ends = logits.argmax(-1), np.cumsum(lengths)
    wrong = np.append(np.flatnonzero((choices != labels).cpu().numpy()), ends[-1])
    first_wrong = wrong[np.searchsorted(wrong, ends - lengths)]
    flat, cuts = choices.tolist(), np.minimum(first_wrong + 1, ends).tolist()
    return [flat[a:b] for a, b in zip((ends - lengths).tolist(), cuts, strict=True)], int((first_wrong >= ends).sum())


def _text_losses(logits: Tensor, labels: Tensor, lengths: Indices) -> tuple[list[list[Any]], float]:
    """For each window, its summed loss and the number of its tokens that were the top choice."""
    losses = F.cross_entropy(logits, labels, reduction="none").view(len(lengths), -1).double().sum(1).tolist()
    tops = (logits.argmax(-1) == labels).view(len(lengths), -1).sum(1).tolist()
    return [list(pair) for pair in zip(losses, tops, strict=True)], sum(tops) / int(lengths[0])


@torch.no_grad()
def decode(
    model: nn.Module, run: RunSettings, prompt: Sequence[int], end: int, longest: int
) -> tuple[list[int], list[FirstVectors]]:
    """The greedy answer, and the front end's output for the tokens read. It stops at `end` or `longest` tokens read.

    A model that cannot use a cache reads the whole text again for each token.
    """
    model.eval()
    device, tokens, read, firsts = device_of(model), list(prompt), 0, list[FirstVectors]()
    cache: Cache | None = {} if run.can_cache else None
    while len(tokens) <= longest and (len(tokens) == len(prompt) or tokens[-1] != end):
        positions = torch.arange(read, len(tokens), device=device)[None]
        answers = positions[0, max(0, len(prompt) - 1 - read) :] - read
        with precision(run, device):
            logits, (first, *_) = model(
                torch.tensor([tokens[read:]], device=device), Layout(positions, positions >= 0, cache), answers
            )
        read, firsts = (0, [first]) if cache is None else (len(tokens), [*firsts, first])
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], firsts
