"""The one kind of error that users see: a message, with no traceback."""

import difflib
import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class HeldoutError(Exception):
    """Names the thing, the cause and the next step."""


@contextmanager
def explained() -> Iterator[None]:
    """Turn what users can put right into a message and exit code 2."""
    try:
        yield
    except HeldoutError as error:
        message = str(error)
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space, then type the same command." if full else "Check the path and its permissions."
        message = f"{error.filename or 'A file'}: {error.strerror or error}. {advice}"
    else:
        return
    print(message, file=sys.stderr, flush=True)
    sys.exit(2)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else all of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if close := difflib.get_close_matches(word[:100].casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[close[0]]}'?"
    return f"Choose from: {some(list(by_folded.values()), 20)}." if by_folded else "None is defined."


def some(names: Iterable[str], most: int = 5) -> str:
    """A list short enough for a message."""
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def optional(module: str) -> Any:
    """A library that only text and zero-shot work need."""
    try:
        return import_module(module)
    except ImportError:
        raise HeldoutError(f"This needs {module}. In heldout's folder, run: pip install -e '.[text]'") from None
