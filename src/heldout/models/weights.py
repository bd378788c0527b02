"""First weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from heldout.settings.base import digest
from heldout.specs.model import ModelSettings


def rows(count: int, width: int, learns: bool = True) -> nn.Parameter:
    """Vectors of about unit length. Every front end's first output is brought to this scale."""
    return nn.Parameter(torch.randn(count, width) * width**-0.5, requires_grad=learns)


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """With no bias; it multiplies the size of its inputs by about `gain`."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


def branch_gain(model: ModelSettings) -> float:
    """Of a branch's last matrix, so that all branches together add about as much at any depth."""
    return float((2 * model.layers) ** -0.5)


@contextmanager
def seeded(seed: int, part: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(digest([seed, part])[:8], 16))
        yield
