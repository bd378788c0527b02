"""Several GPUs or nodes on one run, through DistributedDataParallel.

The pool's worker is rank 0. It alone reads and writes the run's folder; it starts the other ranks, sends
them its state, and tells them before each step whether to take it.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from heldout.store.packs import Pack

_JOINING, _WAITING = timedelta(minutes=5), timedelta(hours=2)  # the others wait while rank 0 scores or saves
_EXIT_SECONDS = 20


class Team:
    """By itself, a team of one."""

    rank, size = 0, 1

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def next_step(self, step: int | None) -> int | None:
        """Rank 0's word: the step to take, or None to stop."""
        return step

    def unsynchronised(self, module: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    def add_up(self, value: Tensor) -> Tensor:
        return value


class Ranks(Team):
    def __init__(self, meeting: distributed.Store, rank: int, size: int, tensors: dict[str, Tensor]) -> None:
        self.rank, self.size = rank, size
        backend = "nccl" if next(iter(tensors.values())).is_cuda else "gloo"
        distributed.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=_JOINING)
        self.orders = distributed.new_group(backend="gloo", timeout=_WAITING)  # on the CPU, so no GPU waits for it
        for value in tensors.values():
            distributed.broadcast(value, 0)

    def wrap(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module)

    def next_step(self, step: int | None) -> int | None:
        distributed.broadcast(word := torch.tensor(-1 if step is None else step), 0, self.orders)
        return None if word < 0 else int(word)

    def unsynchronised(self, module: nn.Module) -> AbstractContextManager[None]:
        assert isinstance(module, DistributedDataParallel)
        context: AbstractContextManager[None] = module.no_sync()
        return context

    def add_up(self, value: Tensor) -> Tensor:
        distributed.all_reduce(value)
        return value


def join(host: str, port: int, rank: int, size: int, tensors: dict[str, Tensor]) -> Ranks:
    return Ranks(distributed.TCPStore(host, port, size, timeout=_JOINING), rank, size, tensors)


@contextmanager
def lead(
    pack: Pack,
    folder: Path,
    member: int,
    size: int,
    compile: bool,
    tensors: dict[str, Tensor],
    orderly: tuple[type[Exception], ...],
) -> Iterator[Team]:
    """`orderly` names the exceptions that are raised between steps, when the others are listening."""
    if size == 1:
        yield Team()
        return
    host = socket.gethostname() if pack.nodes > 1 else "127.0.0.1"
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    meeting = distributed.TCPStore(
        host, port, size, is_master=True, timeout=_JOINING, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    command = [
        sys.executable,
        "-u",
        "-m",
        "heldout.training.follower",
        str(folder),
        str(member),
        host,
        str(port),
        str(int(compile)),
    ]
    followers = _start(command, size // pack.nodes, pack)
    try:
        team = Ranks(meeting, 0, size, tensors)
        try:
            yield team
        except orderly:
            _dismiss(team, followers)
            raise
        _dismiss(team, followers)
    finally:
        for follower in followers:
            follower.kill()
            follower.wait()


def _start(command: list[str], per_node: int, pack: Pack) -> list[subprocess.Popen[bytes]]:
    """A follower's rank is its argument, plus its task number in a Slurm step of its own."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_") or k == "SLURM_CONF"}
    commands = [[*command, str(rank)] for rank in range(1, per_node)]
    if pack.nodes > 1 and pack.request:
        step = {
            "jobid": os.environ["SLURM_JOB_ID"],
            "exclude": os.environ["SLURMD_NODENAME"],
            "nodes": pack.nodes - 1,
            "ntasks": (pack.nodes - 1) * per_node,
            "ntasks-per-node": per_node,
            "cpus-per-task": max(1, pack.cores // per_node),
            "gres": pack.request.gres,
        }
        options = (f"--{name}={value}" for name, value in step.items())
        commands.append(["srun", "--overlap", "--kill-on-bad-exit", *options, *command, str(per_node)])
    return [subprocess.Popen(one, env=environment) for one in commands]


def _dismiss(team: Team, followers: list[subprocess.Popen[bytes]]) -> None:
    """A follower that has already gone must not cost the run its result."""
    with suppress(RuntimeError, subprocess.TimeoutExpired):
        try:
            team.next_step(None)
        finally:
            distributed.destroy_process_group()
        for follower in followers:
            follower.wait(_EXIT_SECONDS)
