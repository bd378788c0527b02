"""`heldout doctor`: check a site file against the cluster before any allocation is spent."""

import re
import shutil
import time
from collections.abc import Iterator
from typing import NamedTuple

from heldout.cluster import preflight, slurm
from heldout.cluster.accounting import save_accounting
from heldout.cluster.machines import Machine
from heldout.cluster.submission import submit
from heldout.store.layout import Store
from heldout.store.packs import Pack, PackFolder, new_invocation_id
from heldout.study.site import Site

_PROBE_MINUTES = 5
_LONGEST_POLL_SECONDS = 180  # of Snakemake's plugin


class Check(NamedTuple):
    level: str  # ok, note or problem
    text: str


def examine(site: Site, store: Store, wait_minutes: float) -> Iterator[Check]:
    if not slurm.is_installed():
        yield Check("problem", "Slurm's sbatch is not on this machine. Run this on a login node.")
        return
    yield from _cluster()
    invocation, probes = new_invocation_id(), {}
    for number, name in enumerate(site.nodes, 1):
        machine = Machine.of_site(site, name)
        largest = machine.shape(machine.slots(1), seconds=10**9)
        if reason := preflight.refusal(name, largest["request"]):
            yield Check("problem", f"{name}: {reason}")
            continue
        yield Check("ok", f"{name}: Slurm accepts the largest job that a study would ask for.")
        yield from _shape(machine)
        if wait_minutes:
            request = largest["request"].model_copy(update={"minutes": min(_PROBE_MINUTES, largest["request"].minutes)})
            own = {"id": f"{invocation}-{number}", "study": "(doctor)", "round": name, "members": ()}
            pack = Pack(**largest | own | {"request": request, "seconds": 0}, created=time.time())
            store.create()
            (folder := PackFolder(store.pack(pack.id))).freeze(pack)
            probes[submit(folder)] = (name, folder)
            yield Check("ok", f"{name}: submitted a short job that starts every worker.")
    if probes:
        yield from _results(store, probes, wait_minutes)


def _cluster() -> Iterator[Check]:
    age = re.search(r"MinJobAge\s*=\s*(\d+)", slurm.call("scontrol", "show", "config"))
    if age and 0 < int(age[1]) <= _LONGEST_POLL_SECONDS:
        text = f"Slurm forgets a job {age[1]} s after it ends, which Snakemake may miss. Prefer `heldout submit`."
        yield Check("note", text)
    if not shutil.which("sacct"):
        yield Check("note", "sacct is missing, so cost will come from the workers' own clocks.")


def _shape(machine: Machine) -> Iterator[Check]:
    assert machine.kind
    listed = slurm.call("sinfo", "--noheader", f"--partition={machine.kind.partition}", "--format=%G")
    real = {int(number) for number in re.findall(r"gpu(?::[^:(\s]+)?:(\d+)", listed)}
    if real and machine.gpus not in real:
        text = f"its nodes have {max(real)} GPUs, not {machine.gpus}. GPUs would sit idle, or cost be misshared."
        yield Check("problem", f"{machine.name}: {text} Correct nodes.{machine.name}.gpus.")


def _results(store: Store, probes: dict[str, tuple[str, PackFolder]], wait_minutes: float) -> Iterator[Check]:
    deadline, waiting = time.monotonic() + 60 * wait_minutes, set(probes)
    try:
        while waiting and time.monotonic() < deadline:
            time.sleep(5)
            waiting &= {job.id for job in slurm.queue() if job.is_live}
    finally:
        if waiting:
            slurm.call("scancel", *waiting)
    for job, (name, folder) in probes.items():
        log = folder.pool_log.read_text(errors="replace") if folder.pool_log.exists() else ""
        ready, starts = re.findall(r"A worker is ready.*?: (.*)", log), folder.starts()
        if job in waiting:
            yield Check("problem", f"{name}: job {job} had not ended in time, and was cancelled. Raise --wait.")
        elif starts and not starts[-1].problem and len(ready) >= folder.read().slots:
            yield Check("ok", f"{name}: job {job} started {len(ready)} workers with {ready[0]}.")
        else:
            why = starts[-1].problem if starts else f"Its node may not see {store.root} or this Python."
            yield Check("problem", f"{name}: job {job} failed. {why} Log: {folder.pool_log}")
    late = save_accounting(store, patience=20)
    yield Check("note", f"{late}.") if late else Check("ok", "sacct reports the jobs.")
