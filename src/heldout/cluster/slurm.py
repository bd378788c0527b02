"""Slurm's commands."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

from heldout.errors import HeldoutError
from heldout.store.layout import Store
from heldout.store.packs import PACK_ID, Pack, PackFolder, Request, pack_folders
from heldout.store.packs import flags as flags

JOB_NAME = "heldout"
_TIMEOUT_SECONDS = 60
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)


class SlurmError(HeldoutError):
    pass


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def call(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # filters
    environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS, env=environment
        )
    except FileNotFoundError:
        raise SlurmError(f"`{command[0]}` is not on this machine") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{command[0]}` gave no answer in {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        raise SlurmError(f"`{command[0]}` failed: {' '.join(done.stderr.split()) or f'exit code {done.returncode}'}")
    return done.stdout


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    pack: str

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED


def queue() -> list[Job]:
    """This user's heldout jobs that Slurm still remembers. A job's comment and its log both name its pack."""
    rows = call("squeue", "--me", "--all", "--noheader", "--states=all", "--Format=JobID:|,State:|,Comment:|,STDOUT:")
    jobs = []
    for row in rows.splitlines():
        if row.count("|") >= 3 and (pack := re.search(PACK_ID, row)):
            job, state, _ = row.split("|", 2)
            jobs.append(Job(job.strip(), state.strip(), pack[0]))
    return jobs


def live_jobs(store: Store) -> dict[str, Pack]:
    """The packs of this results folder that are waiting or running, by job id."""
    if not is_installed() or all(_is_over(folder) for folder in pack_folders(store)):
        return {}
    packs = {job.id: Pack.read(PackFolder(store.pack(job.pack)).file) for job in queue() if job.is_live}
    return {job: pack for job, pack in packs.items() if pack}


def _is_over(folder: PackFolder) -> bool:
    if jobs := folder.job_ids():
        return jobs <= set(folder.accounting().settled)
    return (folder.path / "events").exists() or not (pack := Pack.read(folder.file)) or not pack.request  # local


def queued_runs(jobs: dict[str, Pack]) -> dict[str, str]:
    return {member.run_id: job for job, pack in jobs.items() for member in pack.members}


def options(request: Request) -> dict[str, str | bool]:
    """sbatch's long options, without their dashes."""
    given = {
        "partition": request.partition,
        "account": request.account,
        "qos": request.qos,
        "constraint": request.constraint,
        "gres": request.gres,
        "nodes": str(request.nodes),
        "cpus-per-task": str(request.cores),
        "mem": str(request.memory_mb),
        "time": str(request.minutes),
    }
    return {name: value for name, value in given.items() if value} | extra_options(request)


def extra_options(request: Request) -> dict[str, str | bool]:
    """The options for which Snakemake's Slurm plugin has no resource."""
    given: dict[str, str | bool | None] = {
        # Snakemake's wrappers die of USR1 and TERM, but ignore URG.
        "signal": f"URG@{request.warning_seconds}",
        "open-mode": "append",
        "reservation": request.reservation,
        "exclusive": request.exclusive,
    }
    return {name: value for name, value in given.items() if value}


def known_jobs(store: Store) -> dict[str, Pack]:
    """For looking only: if Slurm does not answer, say so and go on."""
    try:
        return live_jobs(store)
    except SlurmError as error:
        print(f"Queued jobs are not shown, since {error}.", file=sys.stderr)
        return {}
