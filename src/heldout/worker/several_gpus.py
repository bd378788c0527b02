"""Start and dismiss the other ranks of a run on several GPUs or nodes.

The pool's worker is rank 0. It alone reads and writes the run's folder; it starts the other ranks, sends
them its state, and tells them before each step whether to take it.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor, distributed

from heldout.store.packs import Pack
from heldout.training.team import JOINING, Ranks, Team

_EXIT_SECONDS = 20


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
        host, port, size, is_master=True, timeout=JOINING, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    command = [
        sys.executable,
        "-u",
        "-m",
        "heldout.worker.other_rank",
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
