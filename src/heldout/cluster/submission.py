"""A job that an earlier release's `heldout submit` left in the queue calls this by name, from submitit's pickle."""

import os
import sys


def _become(arguments: list[str], log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.execv(sys.executable, [sys.executable, *arguments])
