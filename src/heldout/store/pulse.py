"""A worker's signs of progress, in memory that it shares with its pool, so that a step pays next to nothing for one."""

import mmap
import struct
import time
from typing import NamedTuple

_LAYOUT = struct.Struct("dd?")
SIZE = _LAYOUT.size


class Sign(NamedTuple):
    time: float
    pace: float  # the seconds of its slowest step
    is_paced: bool  # whether it is in a step, and has timed one


class Pulse:
    def __init__(self, descriptor: int = -1) -> None:
        """`descriptor` is an open file of `SIZE` bytes. Without one, nobody else sees the pulse."""
        self.memory = mmap.mmap(descriptor, SIZE)
        self.steps, self.pace = 0, 0.0
        self.step_began: float | None = None

    def restart(self) -> None:
        self.steps, self.pace = 0, 0.0
        self.other_work()

    def step(self) -> None:
        """A step of training begins."""
        self._time_step(now := time.monotonic())
        self.step_began = now
        _LAYOUT.pack_into(self.memory, 0, now, self.pace, self.steps > 1)

    def other_work(self) -> None:
        """Something begins whose length the steps do not foretell."""
        self._time_step(now := time.monotonic())
        self.step_began = None
        _LAYOUT.pack_into(self.memory, 0, now, self.pace, False)

    def _time_step(self, now: float) -> None:
        if self.step_began is not None:
            self.steps += 1
            if self.steps > 1:  # the first may compile kernels
                self.pace = max(self.pace, now - self.step_began)

    def read(self) -> Sign:
        return Sign(*_LAYOUT.unpack_from(self.memory))
