"""Losses and logged values from inside a model's layers. Import `add_loss` and `log` from `heldout` itself."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Recorder(Protocol):
    calls: int

    def add_loss(self, name: str, value: "Tensor | float") -> None: ...

    def log(self, name: str, value: "Tensor | float") -> None: ...


class _Current:
    """A plain attribute, since torch.compile cannot trace a context variable."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None


current = _Current()


def add_loss(name: str, tensor: "Tensor | float") -> None:
    """Add one number, already weighted, to the training loss. Outside a model's forward pass it does nothing."""
    if current.recorder is not None:
        current.recorder.add_loss(name, tensor)


def log(name: str, tensor: "Tensor | float") -> None:
    """Record a tensor's mean. Calls with one name are averaged. Outside a model's forward pass it does nothing."""
    if current.recorder is not None:
        current.recorder.log(name, tensor)


def calls() -> int:
    """Of both, so far in this forward pass."""
    return 0 if current.recorder is None else current.recorder.calls
