"""Ask Slurm whether it would ever run a job, and put a refusal in the site file's terms."""

import re
from contextlib import suppress

from heldout.cluster import partitions, slurm
from heldout.cluster.requests import CPU_NODES
from heldout.store.requests import Request, flags

_BUSY = ("not available", "are busy", "temporarily")


def refusal(node: str, request: Request) -> str | None:
    """None if the job would be queued, and could start. A busy or drained partition is no refusal."""
    return try_out(node, request)[0]


def try_out(node: str, request: Request) -> tuple[str | None, str | None]:
    """Why the job would be refused, and the partition that it would go to."""
    partition = request.partition
    try:
        said = slurm.call("sbatch", "--test-only", *flags(slurm.options(request)), "--wrap=true", merged=True)
        if chosen := re.search(r"in partition (\S+)", said):
            partition = partition if "," in (partition or "") else chosen[1]
    except slurm.SlurmError as error:
        is_busy = not _advice(node, request, error) and any(words in str(error).lower() for words in _BUSY)
        if not (is_busy or error.is_for_want_of_room):  # a full queue empties by itself
            return explain(node, request, error), partition
    with suppress(slurm.SlurmError):
        names = partition.split(",") if partition else ()
        broken = [next(partitions.limits_broken(key_of(node), request, name), None) for name in names]
        if broken and all(broken):
            return f"The job would wait for ever: {broken[0]}", partition
    return None, partition


def key_of(node: str) -> str:
    return node if node == CPU_NODES else f"nodes.{node}"


def explain(node: str, request: Request, error: slurm.SlurmError) -> str:
    advice = _advice(node, request, error)
    return f"{advice} ({error})" if advice else str(error)


def _advice(node: str, request: Request, error: slurm.SlurmError) -> str | None:
    said, at = str(error).lower(), key_of(node)
    if "invalid partition" in said or "no partition specified" in said:
        return f"{at}.partition is {repr(request.partition) if request.partition else 'not set'}. {_partitions()}"
    there = f"partition {request.partition}" if request.partition else "the default partition"
    advice = {
        "invalid account": f"account is {request.account or 'not set'}, which may not use {there}. "
        "`sacctmgr show associations user=$USER` lists your accounts.",
        "invalid qos": f"qos is {request.qos or 'not set'}. Ask your site which one to use.",
        "reservation": f"reservation is {request.reservation}. `scontrol show reservation` lists them.",
        "invalid feature": f"{at}.constraint is {request.constraint}. `sinfo -o %f` lists the features.",
        "qos policy": "A limit of your account or QOS stands in the way. `sacctmgr show qos` lists the limits.",
        "time limit": f"The job asks for {request.minutes} minutes. Lower {at}.max_minutes.",
        "unable to contact": "Slurm is not answering. Try again later.",
        "unrecognized option": f"Check the lists sbatch and {at}.sbatch.",
        "--requeue": "If this cluster does not requeue jobs, add `sbatch: [--no-requeue]`.",
        "--mem": f"If this cluster sets a job's memory itself, add `memory_gb: none` under {at}.",
    }
    memory = f" and {request.memory_mb} MB" if request.memory_mb else ""
    only = f"-p {request.partition} " if request.partition else ""
    shape = (
        f"The job asks for {request.gres or 'no GPU'}, {request.cores} cores{memory} on each of {request.nodes} "
        f"node(s). Compare gpus, gpu_type, cores and memory_gb under {at} with `sinfo {only}-o '%G %c %m'`."
    )
    advice |= dict.fromkeys(("node configuration", "generic resource", "more processors", "memory spec"), shape)
    return next((text for words, text in advice.items() if words in said), None)


def _partitions() -> str:
    with suppress(slurm.SlurmError):
        return f"This cluster has: {', '.join(slurm.call('sinfo', '--noheader', '--format=%R').split())}."
    return "`sinfo` lists the partitions."
