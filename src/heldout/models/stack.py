"""The transformer's blocks. A depth scheme decides which run, and how often.

A state may be held at `scale` times its true size, so that one which doubles every pass cannot overflow.
Branches and norms then act exactly as they would on the true state.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heldout.models.attention import Attention, Layout, select
from heldout.models.weights import linear
from heldout.specs.design import Design
from heldout.specs.model import ModelSettings


class Norm(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.eps = settings.norm_eps
        self.weight = nn.Parameter(torch.ones(settings.width))
        self.bias = nn.Parameter(torch.zeros(settings.width)) if settings.norm == "layer" else None

    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, x.shape[-1:], self.weight, self.eps * scale**2)
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps * scale**2)


class FeedForward(nn.Module):
    def __init__(self, settings: ModelSettings, gain: float) -> None:
        super().__init__()
        self.gated = settings.activation == "swiglu"
        self.up = linear(settings.width, settings.hidden_width * (1 + self.gated))
        self.down = linear(settings.hidden_width, settings.width, gain)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, -1)
            hidden = F.silu(gate) * value
        else:
            hidden = F.gelu(self.up(x))
        result: Tensor = self.down(hidden)
        return result


class Block(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        settings = design.model
        gain = (2 * settings.layers) ** -0.5  # all branches together add about as much at any depth
        rotary_base = settings.rotary_base if settings.positions == "rotary" else None
        kv_heads = settings.kv_heads or settings.heads
        self.attention = Attention(settings.width, settings.heads, kv_heads, rotary_base, gain)
        self.feed_forward = FeedForward(settings, gain)
        self.attention_norm, self.feed_forward_norm = Norm(settings), Norm(settings)
        self.sum_norms = nn.ModuleList(
            Norm(settings) if design.depth.sandwich_norms else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, layout: Layout, only: Tensor | None = None, scale: float = 1.0) -> Tensor:
        attended = self.attention(self.attention_norm(x, scale), layout, only)
        x = self.sum_norms[0](select(x, only).add(attended, alpha=scale))
        result: Tensor = self.sum_norms[1](x.add(self.feed_forward(self.feed_forward_norm(x, scale)), alpha=scale))
        return result


class Stack(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(design) for _ in range(design.model.layers))
        self.norm = Norm(design.model)

    def run(self, x: Tensor, layout: Layout, layers: range, only: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """Those layers on [rows, length, width]. With `only`, the result is just at those flat indices."""
        for layer in layers:
            x = self.blocks[layer](x, layout, only if layer == layers[-1] else None, scale)
        return x if layers else select(x, only)
