"""One slot of a pool: a worker process on one GPU, and the work that it has now."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from heldout.store.packs import Pack, PackFolder

_EXIT_SECONDS = 10


class WorkerProcess:
    def __init__(self, folder: PackFolder, pack: Pack, gpu: str | None) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-u", "-m", "heldout.worker.serving", str(folder.path), str(theirs.fileno())]
        if pack.setup:
            # A login shell, since that is where `module` is defined. exec keeps the process id.
            command = ["bash", "-lc", "\n".join(["set -e", *pack.setup, f"exec {shlex.join(command)}"])]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": gpu or ""}
        with folder.pool_log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        theirs.close()
        self.connection = Connection(ours.detach())
        self.gpu, self.is_ready = gpu, False
        self.is_fresh = True  # it has been given no work yet
        self.told_to_stop_at: float | None = None

    def send(self, **message: str | int | None) -> None:
        with suppress(OSError):  # its death shows when its reply is read
            self.connection.send_bytes(json.dumps(message).encode())

    def stop(self, grace_seconds: float) -> None:
        """Ask once for its attempt to stop, and kill it if it has not by the end of the grace."""
        if self.told_to_stop_at is None:
            self.told_to_stop_at = time.monotonic()
            self.send(stop=1)
        elif time.monotonic() - self.told_to_stop_at > grace_seconds:
            self.process.kill()

    def receive(self) -> dict[str, Any] | None:
        """Its next message, or None if it has died."""
        try:
            message: dict[str, Any] = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None
        self.told_to_stop_at = None
        return message

    def close(self) -> str:
        """End the process, and say how it ended."""
        self.connection.close()
        try:
            code = self.process.wait(_EXIT_SECONDS if self.is_ready else 0.5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            code = self.process.wait()
        if code == -signal.SIGKILL:
            return "its worker was killed by SIGKILL, which often means that memory ran out"
        if code < 0:
            return f"its worker was killed by {signal.Signals(-code).name}"
        return f"its worker exited with code {code}"
