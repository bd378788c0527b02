"""Have another process do what needs torch or a user's code."""

import json
import subprocess
import sys
from typing import Any

from heldout.errors import HeldoutError

_REPLY = "reply: "


def ask(module: str, request: Any, seconds: float | None = None) -> Any:
    """The JSON that it prints after "reply: ". With -P, a user's file cannot import its unfrozen neighbours."""
    command = [sys.executable, "-P", "-m", module]
    try:
        done = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise HeldoutError(f"its process did not end within {seconds} seconds") from None
    for line in reversed(done.stdout.splitlines() if done.returncode == 0 else ()):
        if line.startswith(_REPLY):
            return json.loads(line.removeprefix(_REPLY))
    last_words = "".join(f": {line[:300]}" for line in done.stderr.splitlines()[-1:])
    raise HeldoutError(f"its process ended with code {done.returncode} and no answer{last_words}")
