"""Build a user's module from its frozen source. Run as a program, it checks the settings given for one."""

import inspect
import json
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from heldout.errors import HeldoutError, suggest
from heldout.models.frozen_imports import FrozenImports
from heldout.settings.base import digest
from heldout.settings.validation import explain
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
    settings = TypeAdapter(module.Settings).validate_python(given.settings) if hasattr(module, "Settings") else None
    names = list(inspect.signature(module.build).parameters)[1 + len(arguments) :]
    return module.build(settings, *arguments, **{name: value for name, value in offered.items() if name in names})


def build_user_module(given: UserModule, *sizes: int, layer: int = 0) -> nn.Module:
    if not isinstance(built := call_build(given, *sizes, layer=layer), nn.Module):
        raise HeldoutError(f"{given.file}: build must return a torch.nn.Module.")
    return built


def describe(error: BaseException, file: str, *helpers: str) -> str:
    """With the line of the user's files where it arose."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(error.filename or file, error.lineno)] if isinstance(error, SyntaxError) else []
    own = [f"{name}:{line}" for name, line in places if name in (file, *helpers) and line]
    return f"{own[-1] if own else file}: {type(error).__name__}: {error}"


def _inspect(given: UserModule) -> dict[str, Any]:
    file, settings = given.file, given.settings
    try:
        module = _imported(given)
        if not callable(getattr(module, "build", None)):
            return {"mistake": f"{file} defines no function `build`. Add one.", "at": ["file"]}
        typed: TypeAdapter[Any] = TypeAdapter(getattr(module, "Settings", dict))
        keys = typed.json_schema().get("properties", {})
    except (Exception, SystemExit) as error:
        return {"mistake": describe(error, *given.texts), "at": ["file"]}
    if unknown := [key for key in settings if key not in keys]:
        return {"mistake": f"is not a setting of {file}. {suggest(unknown[0], keys)}", "at": ["settings", unknown[0]]}
    try:
        return {"settings": typed.dump_python(typed.validate_python(settings), mode="json")}
    except ValidationError as failure:
        at, message = explain(failure.errors()[0])
        return {"mistake": message, "at": ["settings", *at]}


if __name__ == "__main__":
    print("\n" + json.dumps(_inspect(UserModule(**json.load(sys.stdin)))))
