"""Send packs to Slurm through submitit, with no controller left running."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from heldout.cluster import slurm
from heldout.store.packs import PackFolder

_SUBMITIT_FILES = Path(".snakemake/heldout/submitit")  # its pickles stay out of the results folder


def submit(folder: PackFolder, dependency: str | None = None, arguments: Sequence[str] = ()) -> str:
    """Returns the job's id. The job runs the pack's pool, or else Python with `arguments`."""
    request = folder.read().request
    assert request
    parameters = slurm.options(request) | {"comment": folder.id, "requeue": True}
    if dependency:
        parameters |= {"dependency": dependency, "kill-on-invalid-dep": "yes"}
    executor = submitit.SlurmExecutor(_SUBMITIT_FILES.absolute())
    executor.update_parameters(
        job_name=slurm.JOB_NAME,
        stderr_to_stdout=True,
        srun_args=slurm.flags({"nodes": 1, "ntasks": 1, "cpus-per-task": request.cores}),
        additional_parameters={name.replace("-", "_"): value for name, value in parameters.items()},
    )
    command = list(arguments) or ["-m", "heldout.cluster.pool", str(folder.path)]
    try:
        job = executor.submit(_become, command, str(folder.output)).job_id
    except FailedJobError as error:
        raise slurm.SlurmError(f"Slurm refused the job: {error}") from None
    folder.note_job(job)
    return job


def _become(arguments: list[str], log: str) -> None:
    """The pool takes the task's place, so that signals and requeuing work as they do under Snakemake."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.execv(sys.executable, [sys.executable, *arguments])
