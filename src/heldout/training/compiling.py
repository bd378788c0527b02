"""The loss and its gradient as compiled code, which on a GPU is replayed as CUDA graphs."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from heldout.batches.packed import Batch, Shape
from heldout.models.transformer import device_of
from heldout.scoring.prediction import precision
from heldout.study.runs import RunSettings
from heldout.training.objective import Compute, Objective, losses, losses_and_values

_FEWEST_STEPS = 2000  # a shorter run would hardly earn back the time spent compiling
_TRIALS = 3  # CUDA graphs are warmed up, then recorded, then replayed
_TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}  # of the gradient's length: above rounding, below a wrong kernel


def should_compile(run: RunSettings, device: torch.device, asked: bool | None) -> bool:
    """Compiled code picks its kernels by timing, so a deterministic run never takes it."""
    if run.can_compile is False or run.train.deterministic:
        return False
    if asked is not None:
        return asked
    return device.type == "cuda" and run.train.steps >= _FEWEST_STEPS and bool(run.can_compile)


@lru_cache(maxsize=1)
def _compiled(recipe: str, shape: Shape, with_graphs: bool) -> Compute:
    """One recipe's code serves all of its seeds. The last recipe's is dropped, and with it its graphs' memory."""
    torch.compiler.reset()
    return torch.compile(
        losses_and_values, fullgraph=True, dynamic=False, mode="reduce-overhead" if with_graphs else None
    )


class CompiledLosses:
    """Stands in for `losses`. It runs eagerly for a batch of another shape, and for good once anything goes wrong."""

    def __init__(self, run: RunSettings, shape: Shape, warn: Callable[[str], None]) -> None:
        self.run, self.shape, self.warn = run, shape, warn
        self.code: Compute | None = None

    def prepare(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        """Compile, and take the code into use only if it gives the eager gradient on a few of these."""
        before = {name: value.clone() for name, value in model.state_dict().items()}
        try:
            # A replay overwrites the gradients of the one before, so they could not be added up.
            with_graphs = device_of(model).type == "cuda" and self.run.train.pieces == 1
            self.code = _compiled(self.run.recipe(), self.shape, with_graphs)
            for batch in islice((batch for batch in batches if batch.shape == self.shape), _TRIALS):
                # On right labels, a resumed model's gradient could be little more than rounding.
                wrong = replace(batch, labels=batch.labels.flip(0))
                eager, compiled = (self._gradient(Objective(model, how), wrong) for how in (losses, self))
                gap = float((compiled - eager).norm() / eager.norm())
                if self.code is not None and not gap <= _TOLERANCE[self.run.train.precision]:
                    self._give_up(f"its gradient is {gap:.1%} away from the eager one")
        except Exception as error:
            self._give_up(_brief(error))
        model.zero_grad()
        model.load_state_dict(before)  # a user's module may keep running averages

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Any, ...]:
        if self.code and batch.shape == self.shape:
            try:
                torch.compiler.cudagraph_mark_step_begin()
                return self.code(model, batch)
            except Exception as error:
                self._give_up(_brief(error))
        return losses_and_values(model, batch)

    def _gradient(self, objective: Objective, batch: Batch) -> Tensor:
        with precision(self.run, device_of(objective)):
            loss = objective(batch)
        loss.backward()
        gradient = torch.cat([value.grad.flatten() for value in objective.parameters() if value.grad is not None])
        objective.zero_grad()
        return gradient

    def _give_up(self, cause: str) -> None:
        self.code = None
        self.warn(f"compiling failed, so it ran eagerly, which is slower: {cause}")


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
