"""Record a plan before its jobs, and later say how today's hypotheses stand to what was recorded."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from heldout.store import registrations
from heldout.store.layout import Store
from heldout.store.registrations import RegisteredPlan, RegisteredRun, Registration
from heldout.store.results import Code
from heldout.store.states import ever_finished
from heldout.study.comparisons import Plan
from heldout.study.loading import Study

StandingKind = Literal["registered", "amended", "withdrawn", "exploratory"]


def register(store: Store, study: Study, rounds: Collection[str], code: Code) -> None:
    """Adds a record only if these rounds' runs or hypotheses differ from their last."""
    earlier = registrations.read_registrations(store, study.name)
    runs: dict[str, list[RegisteredRun]] = {name: [] for name in rounds}
    for run in study.runs:
        if run.round in runs:
            runs[run.round].append(RegisteredRun(test=run.test, arm=run.arm, seed=run.seed, run_id=run.id))
    plans = {name: plan for name, plan in study.plans.items() if not set(plan.rounds).isdisjoint(rounds)}
    last_runs = {name: listed for record in earlier for name, listed in record.rounds.items()}
    last_plans = {name: entry.plan.model_dump() for record in earlier for name, entry in record.hypotheses.items()}
    if last_runs | runs == last_runs and all(last_plans.get(k) == v.model_dump() for k, v in plans.items()):
        return
    known = ever_finished(store)
    finished = {id_ for plan in plans.values() for id_ in plan.run_ids() if id_ in known}
    hypotheses = {
        name: RegisteredPlan(plan=plan, finished_before=len(plan.run_ids() & finished)) for name, plan in plans.items()
    }
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    record = Registration(time=now, code=code, study_sha256=study.sha256, rounds=runs, hypotheses=hypotheses)
    registrations.add_registration(store, study.name, record)


@dataclass(frozen=True)
class Standing:
    status: StandingKind
    why: str
    plan: Plan  # today's, or the registered one if withdrawn
    first: Registration | None = None
    original: RegisteredPlan | None = None
    amended_at: tuple[str, ...] = ()


def standings(study: Study, records: list[Registration]) -> dict[str, Standing]:
    """Today's hypotheses, then registered ones that the file no longer has."""
    firsts = _first_records(records)
    gone = {name: record for name, (record, in_time) in firsts.items() if in_time and name not in study.plans}
    renamed = {record.hypotheses[name].plan.fingerprint(): name for name, record in reversed(gone.items())}

    result = {}
    for name, plan in study.plans.items():
        as_first_named = firsts[name][0].hypotheses[name].plan if name in firsts else plan
        known_as = renamed.pop(as_first_named.fingerprint(), name)
        gone.pop(known_as, None)
        if known_as not in firsts:
            result[name] = Standing("exploratory", "it is not registered", plan)
            continue
        first, in_time = firsts[known_as]
        original = first.hypotheses[known_as]
        if not in_time:
            late = f"it was added after {original.finished_before} of its runs had finished"
            why = "the study file says so" if original.plan.exploratory else late
            result[name] = Standing("exploratory", why, plan, first, original)
        elif original.plan.fingerprint() == plan.fingerprint():
            result[name] = Standing("registered", _early_runs(original), plan, first, original, _changes(name, records))
        else:
            why = "its rule has changed" if original.plan.rule != plan.rule else "its runs or standing have changed"
            result[name] = Standing("amended", why, plan, first, original, _changes(name, records))
    for name, first in gone.items():
        original = first.hypotheses[name]
        result[name] = Standing("withdrawn", "it is no longer in the study file", original.plan, first, original)
    return result


def _first_records(records: list[Registration]) -> dict[str, tuple[Registration, bool]]:
    """For each name, the record that first put it forward as a claim, and whether that was in time."""
    firsts: dict[str, tuple[Registration, bool]] = {}
    started: set[str] = set()
    for record in records:
        for name, entry in record.hypotheses.items():
            if name not in firsts or firsts[name][0].hypotheses[name].plan.exploratory:
                firsts[name] = record, _was_in_time(entry, started)
        started.update(run.run_id for runs in record.rounds.values() for run in runs)
    return firsts


def _was_in_time(entry: RegisteredPlan, started: set[str]) -> bool:
    """Some of its runs may have finished in another study, such as a pilot; never all, and none in this one."""
    runs = entry.plan.run_ids()
    if entry.plan.exploratory or entry.finished_before == len(runs):
        return False
    return entry.finished_before == 0 or started.isdisjoint(runs)


def _early_runs(entry: RegisteredPlan) -> str:
    early, total = entry.finished_before, len(entry.plan.run_ids())
    return f"{early} of its {total} runs had already finished" if early else "before any of its runs finished"


def _changes(name: str, records: list[Registration]) -> tuple[str, ...]:
    prints = [(r.time, r.hypotheses[name].plan.fingerprint()) for r in records if name in r.hypotheses]
    return tuple(when for (_, before), (when, after) in pairwise(prints) if before != after)
