"""The recurrence that the matrix-state mixers share, computed a chunk of tokens at a time.

Each head has a state S [keys, values], which is zero before each example. For each token,

    S <- decay * S;    S <- S + k u^T;    output S^T q

where u is v, or under the delta rule strength * (v - S^T k). Within a chunk all of this is matrix products, and
only the state goes from chunk to chunk, so time grows linearly with length.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from heldout.models.attention import Layout
from heldout.specs.mixers import CHUNK

# A decay for each channel is divided out within a chunk, so its product over one must stay well inside float32.
FASTEST_CHANNEL_DECAY = -64 / CHUNK


class _Decays(NamedTuple):
    """Each is [rows, heads or 1, chunks, token, ...], and zero across the start of an example."""

    sees: Tensor  # [..., token]: whether that token is this one, or an earlier one of its example
    total: Tensor | None  # [..., keys or 1]: the log decay from the start of the chunk or the example
    from_start: Tensor  # [..., keys or 1]: what is left of the incoming state at this token
    to_end: Tensor  # [..., keys or 1]: what is left of this token at the chunk's end


def recur(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, log_decay: Tensor | None = None, strength: Tensor | None = None
) -> Tensor:
    """All are [rows, length, heads, size], as is the result. Heads may share one q and k.

    `log_decay` has size 1, or one for each channel of the keys. With `strength`, of size 1, it is the delta rule.
    """
    length, dtype = v.shape[1], torch.promote_types(v.dtype, torch.float32)
    size = math.ceil(length / math.ceil(length / CHUNK))  # even chunks need the least padding
    with torch.autocast(v.device.type, enabled=False):  # rounding would build up in the state
        q, k, v = (_in_chunks(one.to(dtype), size) for one in (q, k, v))
        log_decay, strength = (one if one is None else _in_chunks(one.to(dtype), size) for one in (log_decay, strength))
        decays = _decays(_in_chunks(layout.positions[..., None, None], size), log_decay, dtype)
        written, erasing = (v, None) if strength is None else _delta_rule(k, v, strength, decays)
        states, written = _through_chunks(k, written, erasing, decays)
        output = (q @ states * decays.from_start) if _is_shared(decays) else (q * decays.from_start) @ states
        output = output + _scores(q, k, decays) @ written
    return output.flatten(2, 3)[:, :, :length].transpose(1, 2)


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """[rows, length, heads, n] to [rows, heads, chunks, size, n]"""
    x = F.pad(x, (0, 0, 0, 0, 0, spare)) if (spare := -x.shape[1] % size) else x
    return torch.unflatten(x.transpose(1, 2).contiguous(), 2, (-1, size))


def _is_shared(decays: _Decays) -> bool:
    """Whether all channels of a head decay alike."""
    return decays.from_start.shape[-1] == 1


def _decays(positions: Tensor, log_decay: Tensor | None, dtype: torch.dtype) -> _Decays:
    places = torch.arange(positions.shape[-2], device=positions.device)[:, None]
    sees = (places >= places.T) & (places - places.T <= positions)
    began_before, lasts = positions > places, sees[..., -1, :, None]
    if log_decay is None:
        return _Decays(sees, None, began_before.to(dtype), lasts.to(dtype))
    total = sees.to(dtype) @ log_decay  # a running sum would carry rounding from one example into the next
    to_end = (total[..., -1:, :] - total).masked_fill(~lasts, -torch.inf).exp()
    return _Decays(sees, total, total.exp() * began_before, to_end)


def _scores(q: Tensor, k: Tensor, decays: _Decays) -> Tensor:
    """[..., token, token]: each q by each k that it sees, decayed over the tokens between them."""
    if (total := decays.total) is None:
        return q @ k.mT * decays.sees
    if _is_shared(decays):
        return q @ k.mT * ((total - total.mT).masked_fill(~decays.sees, 0).exp() * decays.sees)
    return ((q * total.exp()) @ (k * (-total).exp()).mT).masked_fill(~decays.sees, 0)


def _delta_rule(k: Tensor, v: Tensor, strength: Tensor, decays: _Decays) -> tuple[Tensor, Tensor]:
    """A and B such that a chunk with the incoming state S writes u = A - B S."""
    sides = strength * torch.cat([v, k * decays.from_start], -1)
    solved = torch.linalg.solve_triangular(strength * _scores(k, k, decays), sides, upper=False, unitriangular=True)
    written, erasing = solved.split([v.shape[-1], k.shape[-1]], -1)
    return written, erasing


def _through_chunks(k: Tensor, written: Tensor, erasing: Tensor | None, decays: _Decays) -> tuple[Tensor, Tensor]:
    """The state [..., chunks, keys, values] before each chunk, and what each token writes."""
    # Unbinding, unlike indexing, keeps the backward pass linear in the number of chunks.
    keys, kept = (k * decays.to_end).mT.unbind(2), decays.from_start[..., -1, :, None].unbind(2)
    writes, erasers = list(written.unbind(2)), () if erasing is None else erasing.unbind(2)
    states = [written.new_zeros(*written.shape[:2], k.shape[-1], written.shape[-1])]
    for chunk in range(len(writes)):
        if erasers:
            writes[chunk] = writes[chunk] - erasers[chunk] @ states[-1]
        states.append(torch.addcmul(keys[chunk] @ writes[chunk], kept[chunk], states[-1]))
    return torch.stack(states[:-1], 2), torch.stack(writes, 2) if erasers else written
