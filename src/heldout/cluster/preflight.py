"""Ask Slurm whether it would take a job, and put a refusal in the site file's terms."""

from contextlib import suppress

from heldout.cluster import slurm
from heldout.store.packs import Request

_BUSY = ("not available", "are busy", "temporarily")


def refusal(node: str, request: Request) -> str | None:
    """None if the job would be queued. A busy or drained partition is no refusal."""
    try:
        slurm.call("sbatch", "--test-only", *slurm.flags(slurm.options(request)), "--wrap=true")
    except slurm.SlurmError as error:
        said, at = str(error).lower(), f"nodes.{node}"
        if "maxsubmit" in said:  # a full queue empties by itself
            return None
        advice = {
            "invalid partition": f"{at}.partition is '{request.partition}'. {_partitions()}",
            "invalid account": f"account is {request.account or 'not set'}, which may not use partition "
            f"{request.partition}. `sacctmgr show associations user=$USER` lists your accounts.",
            "invalid qos": f"qos is {request.qos or 'not set'}. Ask your site which one to use.",
            "reservation": f"reservation is {request.reservation}. `scontrol show reservation` lists them.",
            "invalid feature": f"{at}.constraint is {request.constraint}. `sinfo -o %f` lists the features.",
            "qos policy": "A limit of your account or QOS stands in the way. `sacctmgr show qos` lists the limits.",
            "time limit": f"The job asks for {request.minutes} minutes. Lower {at}.max_minutes.",
            "unable to contact": "Slurm is not answering. Try again later.",
        }
        shape = (
            f"The job asks for {request.gres}, {request.cores} cores and {request.memory_mb} MB. Compare gpus, "
            f"gpu_type, cores and memory_gb under {at} with `sinfo -p {request.partition} -o '%G %c %m'`."
        )
        advice |= dict.fromkeys(("node configuration", "generic resource", "more processors", "memory spec"), shape)
        for words, text in advice.items():
            if words in said:
                return f"{text} ({error})"
        if not any(words in said for words in _BUSY):
            return str(error)
    return None


def _partitions() -> str:
    with suppress(slurm.SlurmError):
        return f"This cluster has: {', '.join(slurm.call('sinfo', '--noheader', '--format=%R').split())}."
    return "`sinfo` lists the partitions."
