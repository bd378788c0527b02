"""The tests that any variant must pass, for `heldout check` to put a user's module through."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heldout.models.attention import Layout
from heldout.models.transformer import Transformer, parameter_count
from heldout.models.user_module import describe
from heldout.models.weights import seeded
from heldout.specs.design import Design

_VOCABULARY, _TOLERANCE = 24, 1e-4
# Two rows: examples of 4, 5 and 3 tokens; then one of 7, one of 3, and padding.
_POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 0, 0]])
_REAL = torch.arange(24).view(2, 12) < 22


def examine(design: Design) -> tuple[list[str], int | None]:
    """What is wrong with the design, and its parameters apart from those that depend on the data."""
    try:
        model = Transformer(design, _VOCABULARY, 12)
        count = parameter_count(model.stack) + parameter_count(model.depth)
        with seeded(0, "check"), torch.no_grad():
            for parameter in model.parameters():  # a layer that starts at zero would hide what it sees
                parameter.add_(0.05 * torch.randn_like(parameter))
        return list(dict.fromkeys([*_gradients(model), *_leaks(model.train()), *_leaks(model.eval())])), count
    except Exception as error:
        texts = [
            describe(error, getattr(part, "file", None) or str(part.module().__file__)) for part in design.modules()
        ]
        return [f"it cannot be built and run: {max(texts, key=len, default=repr(error))}"], None


def _logits(model: Transformer, tokens: Tensor) -> Tensor:
    with seeded(0, "noise"):
        logits: Tensor = model(tokens, Layout(_POSITIONS, _REAL), torch.arange(tokens.numel()))[0]
    return logits


def _gradients(model: Transformer) -> Iterator[str]:
    tokens = torch.arange(24).view(2, 12)
    logits = _logits(model.train(), tokens)
    torch.nn.functional.cross_entropy(logits, tokens.flatten().roll(1)).backward()
    learning = {name: value.grad for name, value in model.named_parameters() if value.requires_grad}
    if not logits.isfinite().all() or not all(grad is None or grad.isfinite().all() for grad in learning.values()):
        yield "its output or its gradients are not finite"
    if unused := [name for name, gradient in learning.items() if gradient is None]:
        yield f"{unused[0]} gets no gradient. Use it, or make it with requires_grad=False"


@torch.no_grad()
def _leaks(model: Transformer) -> Iterator[str]:
    tokens, example = torch.arange(24), (_POSITIONS.flatten() == 0).cumsum(0)
    before = _logits(model, tokens.view(2, 12))
    for changed in range(24):
        other = tokens.index_fill(0, torch.tensor(changed), (changed + 7) % _VOCABULARY)
        moved = ((_logits(model, other.view(2, 12)) - before).abs().amax(-1) > _TOLERANCE) & _REAL.flatten()
        if (moved & (example == example[changed]))[:changed].any():
            yield "a token sees later tokens, so it could read the answer that it should predict"
        if (moved & (example != example[changed])).any():
            yield "a token sees other examples in its batch. Mask with layout.visible, and keep tokens apart"
