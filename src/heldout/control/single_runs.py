"""Choose some of a study's runs, and set them aside or stop them."""

from collections.abc import Sequence
from pathlib import Path

from heldout.cluster import slurm
from heldout.errors import HeldoutError, count, some, suggest
from heldout.store.claims import last_claim
from heldout.store.layout import Store
from heldout.store.packs import PackFolder
from heldout.store.results import read_result, set_aside
from heldout.study.loading import Study
from heldout.study.runs import Run, work_id


def choose(study: Study, **filters: Sequence[str] | Sequence[int] | None) -> list[Run]:
    """The distinct runs whose round, arm, test and seed are among those given."""
    runs = study.runs
    for key, wanted in filters.items():
        known = [str(value) for value in dict.fromkeys(getattr(run, key) for run in study.runs)]
        for value in map(str, wanted or ()):
            if value not in known:
                raise HeldoutError(f"--{key}: no run has the {key} '{value}'. {suggest(value, known)}")
        runs = [run for run in runs if not wanted or getattr(run, key) in wanted]
    if not runs:
        raise HeldoutError("No run matches all of these filters together. `heldout status --all` lists the runs.")
    return list({run.id: run for run in runs}.values())


def works_of(run: Run) -> list[str]:
    return [work_id(run.id, measure) for measure in (None, *run.measures)]


def _live_packs(store: Store, run: Run) -> set[str]:
    claims = (last_claim(store.attempts(work)) for work in works_of(run))
    holders = (claim.holder() for claim in claims if claim and claim.is_live())
    return {holder.pack for holder in holders if holder and holder.pack}


def rerun(store: Store, runs: list[Run]) -> list[tuple[Run, Path]]:
    if running := [run.label for run in runs if _live_packs(store, run)]:
        raise HeldoutError(f"Still running: {some(running)}. Stop them first with `heldout cancel`.")
    return [(run, folder) for run in runs if (folder := set_aside(store, run.id))]


def cancel(store: Store, runs: list[Run]) -> list[str]:
    """A job is cancelled only if nothing else is left in it; otherwise its pool drops the chosen runs."""
    chosen, done = {run.id for run in runs}, []
    jobs = slurm.live_jobs(store)
    job_of = {pack.id: job for job, pack in jobs.items()}
    for id_ in sorted({*job_of, *(pack for run in runs for pack in _live_packs(store, run))}):
        folder = PackFolder(store.pack(id_))
        members = folder.read().members
        left = {one.run_id for one in members if not all(read_result(store, work) for work in one.works())}
        if stopped := left & chosen:
            for run_id in stopped:
                folder.cancel(run_id)
            if id_ in job_of and left <= folder.cancelled():
                slurm.call("scancel", job_of[id_])
                done.append(f"Cancelled job {job_of[id_]}, with {count(len(stopped), 'run')}.")
            else:
                done.append(f"Stopping {count(len(stopped), 'run')} in pack {id_}; any others in it go on.")
    return done
