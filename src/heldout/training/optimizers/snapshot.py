"""The state of a torch optimizer, which it makes only at first use, in tensors that exist from the start."""

import json
from typing import Any

import torch
from torch import Tensor

from heldout.errors import HeldoutError

_OUTLINE = "outline"  # JSON of all but the tensors, padded with spaces


class Snapshot:
    def __init__(self, used: torch.optim.Optimizer, device: torch.device) -> None:
        """Empty, with room for the state of an optimizer like `used`, which has taken a step."""
        outline, tensors = _split(used)
        self.tensors = {name: torch.zeros_like(value, device=device) for name, value in tensors.items()}
        self.tensors[_OUTLINE] = torch.full((4 * len(outline) + 4096,), ord(" "), dtype=torch.uint8, device=device)

    def take(self, optimizer: torch.optim.Optimizer) -> None:
        outline, tensors = _split(optimizer)
        room = self.tensors[_OUTLINE]
        tensors[_OUTLINE] = torch.frombuffer(bytearray(outline.ljust(len(room))), dtype=torch.uint8)
        for name, value in tensors.items():
            if (kept := self.tensors.get(name)) is None or (kept.shape, kept.dtype) != (value.shape, value.dtype):
                raise HeldoutError(
                    f"The optimizer's state changed its form ({name}), so it cannot be checkpointed. "
                    "Make all of the state in the first step."
                )
            kept.copy_(value.detach())

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        """Not by `load_state_dict`, which would turn whole numbers into the weights' type."""
        if not (outline := self.tensors[_OUTLINE].cpu().numpy().tobytes().strip()):
            return
        groups, states = self._joined(json.loads(outline))
        for group, saved in zip(optimizer.param_groups, groups, strict=True):
            group.update(saved)
        optimizer.state.clear()
        optimizer.state.update({key: state for key, state in zip(_weights(optimizer), states, strict=True) if state})

    def _joined(self, outline: Any) -> Any:
        match outline:
            case {"tensor": name, "on_host": on_host}:
                return self.tensors[name].to("cpu" if on_host else self.tensors[name].device, copy=True)
            case {"dict": pairs}:
                return {key: self._joined(value) for key, value in pairs}
            case {"tuple": items}:
                return tuple(map(self._joined, items))
            case list():
                return list(map(self._joined, outline))
        return outline


def _weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _split(optimizer: torch.optim.Optimizer) -> tuple[bytes, dict[str, Tensor]]:
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    states, tensors = [optimizer.state.get(weight, {}) for weight in _weights(optimizer)], dict[str, Tensor]()
    outline = [_outline(groups, "groups", tensors), _outline(states, "state", tensors)]
    return json.dumps(outline).encode(), tensors


def _outline(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` for JSON, with its tensors moved into `tensors`."""
    match value:
        case Tensor():
            tensors[path] = value
            return {"tensor": path, "on_host": value.is_cpu}
        case dict() if all(isinstance(key, str | int) for key in value):
            return {"dict": [[key, _outline(item, f"{path}/{key}", tensors)] for key, item in value.items()]}
        case list() | tuple():
            items = [_outline(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        case None | int() | float() | str():
            return value
    raise HeldoutError(
        f"The optimizer keeps a {type(value).__name__} ({path}), which cannot be checkpointed. "
        "Keep only tensors, numbers, text, lists and dictionaries."
    )
