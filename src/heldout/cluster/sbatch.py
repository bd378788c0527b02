"""The one way in which a frozen pack becomes a Slurm job, for Snakemake, `heldout submit` and `heldout doctor`."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event

from heldout.cluster import preflight, slurm
from heldout.store.packs import Pack, PackFolder
from heldout.store.requests import flags

_PAUSE_SECONDS = 5, 60  # at first, and at most
_TRIES_WITH_NO_JOB = 3


def send(folder: PackFolder, overrides: Sequence[str] = (), command: str | None = None) -> str:
    """Returns the job's id. `overrides` are options of sbatch, and the shell line `command` must run the pack."""
    pack = folder.read()
    assert pack.request
    # Slurm expands % in the name of a log, and cannot write to one that has a backslash.
    logs = str(folder.job_logs).replace("%", "%%")
    names = {"job-name": slurm.JOB_NAME, "comment": pack.id, "output": os.devnull if "\\" in logs else f"{logs}/%j.log"}
    options = [*flags(names | slurm.options(pack.request)), *overrides]  # of two options, sbatch takes the later
    # Only a step is sent the warning of the time limit.
    step = ["srun", *flags({"nodes": 1, "ntasks": 1, "cpus-per-task": pack.request.cores})]
    script = f"#!/bin/sh\nexec {shlex.join([*step, 'sh', '-c', command or _command(folder, pack)])}\n"
    try:
        printed = slurm.call("sbatch", "--parsable", *options, script=script)
    except slurm.SlurmError as error:
        raise slurm.SlurmError(preflight.explain(pack.node, pack.request, error)) from None
    jobs: list[str] = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", printed, re.MULTILINE)
    if not jobs:
        raise slurm.SlurmError(f"`sbatch` named no job: {printed.strip()[:200]}")
    with suppress(OSError):  # Slurm makes the same file when the job starts
        folder.note_job(jobs[-1])
    return jobs[-1]


def _command(folder: PackFolder, pack: Pack) -> str:
    store, arguments = folder.store(), ["heldout.cluster.pool", str(folder.path)]
    if pack.purpose == "report":
        study = store.frozen_study(pack.study, pack.study_sha256)
        arguments = ["heldout", "report", str(study), f"--results={store.root}"]
    return f"exec {shlex.join([sys.executable, '-m', *arguments])} >>{shlex.quote(str(folder.output))} 2>&1"


def behind(jobs: Sequence[str], condition: str) -> list[str]:
    """The overrides that make a job wait for others. `condition` is Slurm's, such as afterok."""
    return [f"--dependency={':'.join([condition, *jobs])}", "--kill-on-invalid-dep=yes"] if jobs else []


def when_room(attempt: Callable[[], str], is_over: Event, on_full: Callable[[slurm.SlurmError], None]) -> str | None:
    """Repeat an attempt to send while the queue is full. None if `is_over` was set first."""
    pause, tries_left = _PAUSE_SECONDS[0], _TRIES_WITH_NO_JOB
    while not is_over.is_set():
        try:
            return attempt()
        except slurm.SlurmError as error:
            if error.is_for_want_of_room:  # which only the end of one of this user's jobs is sure to make
                tries_left = _TRIES_WITH_NO_JOB if slurm.has_any_job() else tries_left - 1
            if not (error.is_for_want_of_room and tries_left):
                raise
            on_full(error)
        is_over.wait(pause)
        pause = min(2 * pause, _PAUSE_SECONDS[1])
    return None
