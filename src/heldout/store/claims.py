"""Exclusive claims that lapse when their holder dies: attempts at a run, and the controller's lease.

A claim is a numbered folder, renamed into place with its record already inside. Only one of two
rivals can do that, on any file system; `flock` is missing or node-local on many Lustre and NFS mounts.
"""

import errno
import os
import shutil
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from heldout.store.files import Record, names_in, scratch_name

HEARTBEAT_SECONDS = 10
LAPSE_SECONDS = 120  # NFS may show a file's time up to a minute late

Outcome = Literal["finished", "diverged", "leaked", "stopped", "failed"]


class Holder(Record):
    host: str
    pid: int
    process_start: int  # seconds after boot: tells the process from a later one with its id
    time: float
    pack: str | None = None
    job: str | None = None
    node: str | None = None
    gpu: str | None = None

    @classmethod
    def of(cls, pid: int, **place: str | None) -> "Holder":
        start = _process_start(pid) or 0
        return cls(host=socket.gethostname(), pid=pid, process_start=start, time=time.time(), **place)

    def is_known_dead(self) -> bool:
        if self.host != socket.gethostname():
            return False
        start = _process_start(self.pid)
        return start is None or abs(start - self.process_start) > 2


def _process_start(pid: int) -> int | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == "zombie" else round(process.create_time() - psutil.boot_time())
    except psutil.Error:
        return None


class Ending(Record):
    outcome: Outcome
    cause: str = ""
    time: float


@dataclass(frozen=True)
class Claim:
    folder: Path

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def holder(self) -> Holder | None:
        return Holder.read(self.folder / "claim.json")

    def ending(self) -> Ending | None:
        return Ending.read(self.folder / "ended.json")

    def end(self, outcome: Outcome, cause: str = "") -> None:
        Ending(outcome=outcome, cause=cause, time=time.time()).write(self.folder / "ended.json")

    def beat(self) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.folder / "claim.json")

    def keep_beating(self) -> None:
        """From a thread, for as long as this process lives and the claim has not ended."""

        def beat() -> None:
            while not (self.folder / "ended.json").exists():
                with suppress(OSError):
                    self.beat()
                time.sleep(HEARTBEAT_SECONDS)

        threading.Thread(target=beat, daemon=True).start()

    def is_live(self) -> bool:
        holder = self.holder()
        if holder is None or holder.is_known_dead() or (self.folder / "ended.json").exists():
            return False
        return time.time() - (self.folder / "claim.json").stat().st_mtime < LAPSE_SECONDS

    def is_superseded(self) -> bool:
        return self.folder.with_name(str(self.number + 1)).exists() or not self.folder.exists()


def claims_in(parent: Path) -> list[Claim]:
    """Oldest first."""
    numbers = sorted(int(name) for name in names_in(parent) if name.isdigit())
    return [Claim(parent / str(number)) for number in numbers]


def last_claim(parent: Path) -> Claim | None:
    return next(reversed(claims_in(parent)), None)


def take(parent: Path, holder: Holder) -> Claim | None:
    """The next claim, or None if someone alive has the last."""
    last = last_claim(parent)
    if last and last.is_live():
        return None
    folder = parent / str(last.number + 1 if last else 1)
    scratch = scratch_name(folder)
    try:
        holder.write(scratch / "claim.json")
        scratch.rename(folder)
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return None
        raise
    return Claim(folder)
