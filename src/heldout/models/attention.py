"""Causal attention over rows of packed examples."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.weights import linear

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # each attention layer's keys and values so far


class Layout:
    """Where the tokens of a batch stand. Positions restart at each example, and that defines the mask.

    Padding has position 0, so it sees only itself.
    """

    def __init__(self, positions: Tensor, real: Tensor, cache: Cache | None = None) -> None:
        self.positions, self.real, self.cache = positions, real, cache  # both [rows, length]
        past = next(iter(cache.values()))[0].shape[2] if cache else 0
        keys = torch.arange(past + positions.shape[1], device=positions.device)
        distance = keys[past:, None] - keys
        self.visible = ((distance >= 0) & (distance <= positions[..., None]))[:, None]  # [rows, 1, query, key]
        self._turns: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def share(self) -> Tensor:
        """[rows, length, 1]: weights that turn a sum into the mean over real tokens."""
        return (self.real / self.real.sum())[..., None]

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary positions on [rows, heads, length, size]."""
        half = x.shape[-1] // 2
        if half not in self._turns:
            rates = 10_000 ** (-torch.arange(half, device=x.device) / half)
            angles = self.positions[:, None, :, None] * rates
            self._turns[half] = angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
        cos, sin = self._turns[half]
        return (x * cos + x.roll(half, -1) * sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, rotary: bool, gain: float = 1.0) -> None:
        super().__init__()
        self.heads, self.rotary = heads, rotary
        self.qkv = linear(width, 3 * width)
        self.out = linear(width, width, gain)

    def forward(self, x: Tensor, layout: Layout, only: Tensor | None = None) -> Tensor:
        """[rows, length, width] to the same, or to [len(only), width] at those flat indices."""
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        if self.rotary:
            q, k = layout.rotate(q), layout.rotate(k)
        if layout.cache is not None:
            if self in layout.cache:
                k, v = (torch.cat(pair, 2) for pair in zip(layout.cache[self], (k, v), strict=True))
            layout.cache[self] = k, v
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=layout.visible).transpose(1, 2).flatten(2)
        result: Tensor = self.out(select(mixed, only))
        return result


def select(x: Tensor, only: Tensor | None) -> Tensor:
    return x if only is None else x.flatten(0, 1).index_select(0, only)
