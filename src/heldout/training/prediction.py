"""A model's answers: all of a set in one pass each, or one whole answer by free decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from heldout.models.attention import Cache, Layout
from heldout.models.front_ends import FirstVectors
from heldout.models.transformer import Transformer
from heldout.store.results import KitHealth
from heldout.study.front_ends import KitSettings
from heldout.study.runs import RunSettings
from heldout.training.batches import Encoded, Indices


class Diverged(Exception):
    """The loss or the logits are no longer finite."""


@dataclass(frozen=True)
class Predictions:
    answers: list[list[int]]  # each up to and including its first wrong token
    score: float | None
    kit: KitHealth | None


def precision(run: RunSettings, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=run.train.precision == "bfloat16")


@torch.no_grad()
def predict(
    model: Transformer, run: RunSettings, examples: Encoded, chosen: Indices, between: Callable[[], None]
) -> Predictions:
    """Greedy decoding is right if and only if every choice is right given the true prefix.

    So one pass over the true answers gives the greedy answer up to its first wrong token.
    `between` is called before each batch, and may raise to stop.
    """
    model.eval()
    device = model.output.weight.device
    answers: dict[int, list[int]] = {}
    use = np.zeros(run.front_end.parts if isinstance(run.front_end, KitSettings) else 0)
    right = 0
    for chunk in examples.in_chunks(chosen):
        between()
        batch = examples.batch(chunk, device)
        with precision(run, device):
            logits, first = model(batch.tokens, batch.layout(), batch.answers)
        if not logits.isfinite().all():
            raise Diverged
        choices = logits.argmax(-1)
        ends = np.cumsum(examples.answer_lengths[chunk])
        starts = ends - examples.answer_lengths[chunk]
        wrong = np.append(np.flatnonzero((choices != batch.labels).cpu().numpy()), ends[-1])
        first_wrong = wrong[np.searchsorted(wrong, starts)]
        right += int((first_wrong >= ends).sum())
        flat, cuts = choices.tolist(), np.minimum(first_wrong + 1, ends).tolist()
        answers |= {i: flat[a:b] for i, a, b in zip(chunk.tolist(), starts.tolist(), cuts, strict=True)}
        if first.parts is not None:
            use += np.bincount(first.parts[batch.real].flatten().cpu().numpy(), minlength=len(use))
    score = right / len(chosen) if len(chosen) else None
    return Predictions([answers[index] for index in chosen.tolist()], score, kit_health(use))


def kit_health(use: np.ndarray) -> KitHealth | None:
    """From the times that each part was chosen."""
    if not use.any():
        return None
    shares = use[use > 0] / use.sum()
    return KitHealth(parts=len(use), used=len(shares), perplexity=float(np.exp(-shares @ np.log(shares))))


@torch.no_grad()
def decode(
    model: Transformer, run: RunSettings, prompt: Sequence[int], end: int, longest: int
) -> tuple[list[int], list[FirstVectors]]:
    """The greedy answer, and the front end's output at each call. It stops at `end` or `longest` tokens read."""
    model.eval()
    device = model.output.weight.device
    cache: Cache = {}
    unread, read, answer, firsts = list(prompt), 0, [], []
    while read + len(unread) <= longest and unread != [end]:
        positions = torch.arange(read, read + len(unread), device=device)[None]
        layout = Layout(positions, torch.ones_like(positions, dtype=torch.bool), cache)
        with precision(run, device):
            logits, first = model(torch.tensor([unread], device=device), layout, positions[0, -1:] - read)
        read += len(unread)
        unread = [int(logits.argmax())]
        answer += unread
        firsts.append(first)
    return answer, firsts
