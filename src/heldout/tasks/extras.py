"""Libraries that only text and zero-shot work need."""

from importlib import import_module
from typing import Any

from heldout.errors import HeldoutError


def optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise HeldoutError(f"This needs {module}. In heldout's folder, run: pip install -e '.[text]'") from None
