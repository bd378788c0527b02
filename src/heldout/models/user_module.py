"""Build a user's module from its frozen source. Run as a program, it checks the settings given for one."""

import inspect
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from heldout.errors import HeldoutError
from heldout.settings.base import digest
from heldout.specs.frozen_imports import FrozenImports
from heldout.specs.own_code import describe as describe
from heldout.specs.own_code import inspected, settings_for
from heldout.specs.user_module import UserModule

_modules: dict[str, ModuleType] = {}  # of the model that was built last


def seed_everything(seed: int) -> None:
    """Every global generator that a user's code may draw from. A run on a GPU may draw on the CPU too."""
    random.seed(seed)
    np.random.seed(divmod(seed % 2**64, 2**32))
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded_everywhere(seed: int, purpose: str) -> Iterator[None]:
    """The generators are then put back as they were."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        seed_everything(int(digest([seed, purpose])[:8], 16))
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def forget_imports() -> None:
    """The next model runs its files anew, so what they draw or count at their top is its own."""
    _modules.clear()


def _imported(given: UserModule) -> ModuleType:
    if (key := digest(list(given.texts.items()))) not in _modules:
        _modules[key] = FrozenImports(given).main()
    return _modules[key]


def call_build(given: UserModule, *arguments: Any, **offered: Any) -> Any:
    """Its `build` also gets each of `offered` that it names."""
    module = _imported(given)
    names = list(inspect.signature(module.build).parameters)[1 + len(arguments) :]
    return module.build(
        settings_for(module, given), *arguments, **{name: value for name, value in offered.items() if name in names}
    )


def build_user_module(given: UserModule, *sizes: int, layer: int = 0) -> nn.Module:
    if not isinstance(built := call_build(given, *sizes, layer=layer), nn.Module):
        raise HeldoutError(f"{given.file}: build must return a torch.nn.Module.")
    return built


def _inspect(given: UserModule) -> dict[str, Any]:
    return inspected(given, "build")


if __name__ == "__main__":
    print("\n" + json.dumps(_inspect(UserModule(**json.load(sys.stdin)))))
