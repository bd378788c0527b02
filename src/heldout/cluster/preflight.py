"""What Slurm says of its partitions, and whether it would ever run a job, in the site file's terms."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from heldout.cluster import slurm
from heldout.cluster.requests import CPU_NODES
from heldout.store.requests import Request, flags


@dataclass(frozen=True, eq=False)
class Nodes:
    """Nodes of one shape in one partition."""

    partition: str
    count: int
    gpus: dict[str, int]  # by type; the type may be empty
    cpus: int  # hardware threads
    threads_per_core: int
    memory_mb: int
    features: tuple[str, ...]


def nodes(partition: str | None = None) -> list[Nodes]:
    """Without a partition, those of all that this user is shown."""
    only = [f"--partition={partition}"] if partition else []
    found = []
    for row in slurm.call("sinfo", "--noheader", "--exact", *only, "--format=%R|%D|%G|%c|%Z|%m|%f").splitlines():
        name, count, gres, cpus, threads, memory, features = row.split("|", 6)
        if int(count):
            gpus = {kind: int(n) for kind, n in re.findall(r"(?:^|,)gpu:(?:([^:(,]+):)?(\d+)(?=[(,]|$)", gres)}
            named = () if features == "(null)" else tuple(features.split(","))
            found.append(Nodes(name, int(count), gpus, _number(cpus), _number(threads), _number(memory), named))
    return found


def _number(text: str) -> int:
    return int(text.rstrip("+"))


def settings_of(partition: str) -> dict[str, str]:
    shown = slurm.call("scontrol", "--all", "--oneliner", "show", "partition", partition)
    return dict(re.findall(r"(\w+)=(\S*)", shown))


def minutes_in(text: str) -> float:
    """Of a limit as Slurm prints it: [days-]hours:minutes:seconds. Anything else means no limit."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)):
        return math.inf
    return 1440 * int(parts[1] or 0) + 60 * int(parts[2]) + int(parts[3])


def limits_broken(at: str, request: Request, partition: str) -> Iterator[str]:
    """Limits that, unless a site enforces them at submission, leave a job waiting for ever.

    Accounts and QOS are not held against the partition's lists, since sites rename both as a job is submitted.
    """
    limits, (lifted, longest) = settings_of(partition), _qos(request.qos)
    if "PartitionTimeLimit" not in lifted and request.minutes > (most := minutes_in(limits.get("MaxTime", ""))):
        yield f"partition {partition} allows {most} minutes, not {request.minutes}. Lower {at}.max_minutes."
    if request.minutes > longest:
        yield f"QOS {request.qos} allows {longest} minutes, not {request.minutes}. Lower {at}.max_minutes."
    if "PartitionMinNodes" not in lifted and request.nodes < int(limits.get("MinNodes", 0)):
        yield f"partition {partition} takes only jobs of {limits['MinNodes']} nodes or more. Choose another."
    memory = limits.get("MaxMemPerNode", "")
    if memory.isdigit() and (request.memory_mb or 0) > int(memory):
        yield f"partition {partition} allows {memory} MB a node, not {request.memory_mb}. Lower {at}.memory_gb."


def _qos(name: str | None) -> tuple[str, float]:
    """Its flags, which may lift a partition's limits, and its own time limit. Unnamed, it could be any."""
    with suppress(slurm.SlurmError):
        table = slurm.call("sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=name,flags,maxwall")
        rows = [row for line in table.splitlines() if len(row := line.split("|")) == 3]
        for _, lifted, longest in (row for row in rows if row[0] == name):
            return lifted, minutes_in(longest)
        return ",".join(row[1] for row in rows), math.inf
    return "", math.inf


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
        broken = [next(limits_broken(key_of(node), request, name), None) for name in names]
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
