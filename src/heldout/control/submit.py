"""`heldout submit`: the workflow's steps, for sites that kill long processes on the login node."""

import time

from heldout.cluster.submission import submit
from heldout.control.aggregate import aggregate, analyse
from heldout.control.launch import Launch
from heldout.data.datasets import ensure_dataset
from heldout.errors import HeldoutError, count
from heldout.report.progress import say
from heldout.report.status_page import write_status_page
from heldout.report.terminal import summary
from heldout.store.packs import Pack, PackFolder

_REPORT_MINUTES, _REPORT_MEMORY_MB = 20, 4000


def submit_study(launch: Launch) -> bool:
    """True if nothing was held back."""
    (study,), store, site = launch.studies, launch.store, launch.placement.site
    assert site
    if site.max_jobs < 2:
        raise HeldoutError(f"{launch.options.site}: `heldout submit` needs a max_jobs of at least 2.")
    launch.prepare(wait=False)
    packs = launch.pack_plan.packs
    if not packs:
        say(summary(aggregate(store, study, launch.options.mirror)))
        return not launch.held_back
    for settings in launch.data_needed().values():
        ensure_dataset(store, settings, launch.options.mirror)
    sent = packs[: site.max_jobs - 1]
    jobs: dict[str, str] = {}
    for pack in sent:
        awaited = ":".join(jobs[id_] for id_ in pack.after)
        jobs[pack.id] = submit(PackFolder(store.pack(pack.id)), awaited and f"afterok:{awaited}")
        say(f"Job {jobs[pack.id]}: round {pack.round}, {count(pack.runs, 'run')} on {pack.node}")
    last = _report_pack(sent[-1], f"{launch.pack_plan.id}-0", site.report_partition)
    (folder := PackFolder(store.pack(last.id))).freeze(last)
    frozen = store.frozen_study(study.name, study.sha256)
    arguments = ["-m", "heldout", "report", str(frozen), f"--results={store.root}"]
    job = submit(folder, f"afterany:{':'.join(jobs.values())}", arguments)
    write_status_page(analyse(store, study))
    say(f"Job {job} then builds {store.report(study.name)}\nLive status: {store.status_page(study.name)}")
    if len(sent) < len(packs):
        say(f"max_jobs holds back {count(len(packs) - len(sent), 'pack')}. Submit again once these have ended.")
    return len(sent) == len(packs) and not launch.held_back


def _report_pack(like: Pack, id_: str, partition: str | None) -> Pack:
    """A pack with no runs, so that the report's job is costed like any other."""
    assert like.request
    small = {"gpus": 0, "cores": 1}
    request = like.request.model_copy(
        update=small
        | {
            "memory_mb": _REPORT_MEMORY_MB,
            "minutes": min(_REPORT_MINUTES, like.request.minutes),
            "exclusive": False,
            "nodes": 1,
            "node_share": like.request.node_share / like.request.cores,
        }
        | ({"partition": partition, "constraint": None, "reservation": None} if partition else {})
    )
    own = {"id": id_, "created": time.time(), "members": (), "tunings": (), "after": (), "slots": 0, "seconds": 0.0}
    return like.model_copy(update=small | own | {"request": request})
