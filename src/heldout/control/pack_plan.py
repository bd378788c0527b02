"""Decide which remaining runs go in which packs."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from heldout.cluster import estimates
from heldout.cluster.estimates import Speed, real_sizes
from heldout.cluster.machines import Machine
from heldout.control.options import Options
from heldout.data.datasets import stored_dataset
from heldout.errors import HeldoutError, suggest
from heldout.store.packs import Member, Pack, may_compile, new_invocation_id
from heldout.store.results import Code
from heldout.store.states import Survey
from heldout.study.fitting import require_fit
from heldout.study.loading import Study
from heldout.study.runs import Run
from heldout.study.site import Site

_MOST_CALIBRATING = 200  # finished runs, spread over the study
_LOGIN_SECONDS = 60  # of CPU time that making a data set may take on a login node


class Placement:
    """Where each round runs."""

    def __init__(self, options: Options, site: Site | None, cores: int = 1) -> None:
        self.options, self.site = options, site
        self.local = None if site else Machine.local(cores, options.device)
        if site and options.node and options.node not in site.nodes:
            hint = suggest(options.node, site.nodes)
            raise HeldoutError(f"{options.site} has no kind of node '{options.node}'. {hint}")

    def machine(self, study: Study, round_: str) -> Machine:
        if self.site is None:
            assert self.local
            return self.local
        name = self.options.node or study.settings.rounds[round_].node or next(iter(self.site.nodes))
        if name not in self.site.nodes:
            message = f"{self.options.site} has no kind of node '{name}'. {suggest(name, self.site.nodes)}"
            raise study.document.error(("rounds", round_, "node"), message)
        return Machine.of_site(self.site, name, self.options.device)


def _member(run: Run, seconds: float, study: Study) -> Member:
    undecided = {decision.id for decision in study.open_decisions(run)}
    return Member(
        **{key: getattr(run, key) for key in ("data_id", "test", "arm", "seed", "measures")},
        run_id=run.id,
        settings=run.settings.model_dump(mode="json"),
        seconds=seconds,
        vocabulary=run.settings.data.size().vocabulary,
        when=tuple((id_, outcome) for id_, outcome in run.when if id_ in undecided and outcome is not None),
        stand_in=run.stand_in,
    )


def _alternatives(run: Run, member: Member, study: Study) -> list[Member]:
    """A run that waits on a choice takes one place in a pack, and is frozen there as all that it may become."""
    return [_member(one, member.seconds, study) for one in study.possible([run])] if run.is_waiting else [member]


def _calibrated(machine: Machine, survey: Survey) -> Speed:
    ended = [run for run in survey.distinct() if survey.statuses[run.id].is_done]
    sample = [(run.settings, survey.result(run.id)) for run in ended[:: len(ended) // _MOST_CALIBRATING + 1]]
    speed = replace(machine.speed(), size_of=real_sizes(survey.store))
    return speed.calibrated(machine.name, ((settings, result) for settings, result in sample if result))


def _seconds_left(run: Run, survey: Survey, speed: Speed, known: dict[tuple[object, ...], float]) -> float:
    """`known` keeps what was worked out for the run's other seeds on that kind of node."""
    status, measures = survey.statuses[run.id], survey.remaining_measures(run)
    done = status.progress.step / status.progress.steps if status.progress else 0
    key = (run.recipe, run.data_id, status.is_done, done, *(measure.id for measure in measures))
    if key not in known:
        known[key] = sum(speed.scoring(run.settings, measure) for measure in measures)
        if not status.is_done:
            known[key] += speed.training(run.settings) * (1 - done) + speed.scoring(run.settings)
    return known[key]


@dataclass(frozen=True)
class PackPlan:
    placement: Placement
    id: str = field(default_factory=new_invocation_id)
    packs: tuple[Pack, ...] = ()
    queued: tuple[Pack, ...] = ()  # of earlier commands; new packs may come after them
    speeds: Mapping[str, Speed] = field(default_factory=dict)  # by kind of node
    over_budget: int = 0  # runs

    def with_runs(self, study: Study, survey: Survey, runs: list[Run], budget: float | None = None) -> "PackPlan":
        """As far as they fit in `budget` node-hours. `study` has the choices made so far. No run is packed twice."""
        packed = {work for pack in self.packs for member in pack.members if not member.when for work in member.works()}
        absent = {work for run in study.runs for work in run.works()} - packed if study.decisions else set()
        absent -= {work for work, status in survey.statuses.items() if status.is_done}
        absent -= {work for pack in self.queued for member in pack.members for work in member.works()}
        for run in {(r.round, r.test, r.arm, r.recipe): r for r in runs if not survey.statuses[r.id].is_done}.values():
            require_fit(study, run, *self.placement.machine(study, run.round).memory())
        groups: dict[tuple[str, int, int], list[tuple[Run, Member]]] = defaultdict(list)  # by round, stage and GPUs
        speeds, over_budget, left = dict(self.speeds), self.over_budget, math.inf if budget is None else budget
        known: dict[str, dict[tuple[object, ...], float]] = defaultdict(dict)
        for run in runs:
            machine, decisions = self.placement.machine(study, run.round), study.open_decisions(run)
            if machine.name not in speeds:
                speeds[machine.name] = _calibrated(machine, survey)
            if not all(absent.isdisjoint(decision.inputs()) for decision in decisions):
                if left < 0:  # else those inputs are held back, and that is told
                    over_budget += 1
            elif not packed.issuperset(run.works()):
                seconds = _seconds_left(run, survey, speeds[machine.name], known[machine.name])
                ranks = 1 if survey.statuses[run.id].is_done else run.settings.train.gpus  # a measure takes one
                left -= seconds / 3600 * machine.nodes(ranks) / machine.slots(run.settings.train.threads, ranks)
                if left < 0:
                    over_budget += 1
                else:
                    groups[run.round, len(decisions), ranks].append((run, _member(run, seconds, study)))
                    absent.difference_update(run.works())
        plan = replace(self, speeds=speeds, over_budget=over_budget)
        for key in sorted(groups, key=lambda key: (study.round_order.index(key[0]), key[1])):
            plan = plan._with_data(study, survey, [run for run, _ in groups[key]])
            plan = plan._with_group(study, groups[key], key[2], len(groups))
        return plan if budget is None else plan._rationed(len(self.packs), budget)

    def _with_pack(self, study: Study, round_: str, **fields: Any) -> "PackPlan":
        id_ = f"{self.id}-{len(self.packs) + 1}"
        pack = Pack(id=id_, study=study.name, round=round_, study_sha256=study.sha256, created=time.time(), **fields)
        return replace(self, packs=(*self.packs, pack))

    def _with_data(self, study: Study, survey: Survey, runs: list[Run]) -> "PackPlan":
        """A job for each of their data sets that is too heavy for a login node."""
        plan = self
        for run in {run.data_id: run for run in runs}.values():
            seconds, data = run.settings.data.making_seconds(), run.settings.data
            is_heavy = self.placement.site and seconds >= _LOGIN_SECONDS
            if is_heavy and run.data_id not in self.data_in_jobs() and not stored_dataset(survey.store, run.data_id):
                shape = self.placement.machine(study, run.round).shape_for_data(seconds)
                plan = plan._with_pack(study, run.round, data=(data,), mirror=self.placement.options.mirror, **shape)
        return plan

    def data_in_jobs(self) -> set[str]:
        return {data.id for pack in (*self.queued, *self.packs) for data in pack.data}

    def _with_group(self, study: Study, entries: list[tuple[Run, Member]], ranks: int, groups: int) -> "PackPlan":
        round_, runs = entries[0][0].round, {run.id: run for run, _ in entries}
        machine, site = self.placement.machine(study, round_), self.placement.site
        compile_ = self.placement.options.compile
        slots = machine.slots(max(run.settings.train.threads for run in runs.values()), ranks)
        shares = [[member for _, member in entries]]
        if site:  # one place in the queue is kept for the last job of `heldout submit`
            most, by_family = (site.max_jobs - 1) // groups, may_compile(machine.device, compile_)
            shares = estimates.split(shares[0], slots, site.pack_minutes * 60, most, by_family)
        plan, earlier = self, {pack.id: pack.makes for pack in (*self.queued, *self.packs)}
        for share in shares:
            used, needs = min(slots, len(share)), study.needs(round_, [runs[member.run_id] for member in share])
            members = [frozen for member in share for frozen in _alternatives(runs[member.run_id], member, study)]
            awaited = dict.fromkeys(id_ for member in members for id_, _ in member.when)
            plan = plan._with_pack(
                study,
                round_,
                members=members,
                after=[id_ for id_, makes in earlier.items() if not needs.isdisjoint(makes)],
                decisions=[study.decisions[id_] for id_ in awaited],
                record=study.settings.record,
                compile=compile_,
                **machine.shape(used, estimates.length(share, used), ranks),
            )
        return plan

    def _rationed(self, first: int, budget: float) -> "PackPlan":
        """From `first` on, each pack gets a part of the budget in step with its work, and a time limit to fit."""
        packs, over_budget = self.packs[first:], self.over_budget
        while any(pack.members for pack in packs):
            total, rationed = sum(pack.node_hours for pack in packs), []
            for pack in packs:
                assert pack.request
                allowed = pack.seconds * budget / total
                request = pack.request.model_copy(update={"minutes": min(pack.request.minutes, int(allowed // 60))})
                rationed.append(pack.model_copy(update={"request": request, "allowed_seconds": allowed}))
            if all(pack.request and pack.request.minutes for pack in rationed):
                return replace(self, packs=(*self.packs[:first], *rationed), over_budget=over_budget)
            over_budget += packs[-1].runs
            packs = packs[:-1]
        return replace(self, packs=self.packs[:first], over_budget=over_budget)

    def only(self, ids: Collection[str]) -> "PackPlan":
        return replace(self, packs=tuple(pack for pack in self.packs if pack.id in ids))

    def stamped(self, code: Code, of_studies: Mapping[str, Code]) -> "PackPlan":
        """As they are frozen. `heldout cancel` knows a controller's packs by their being newer than its lease."""
        stamp = {"code": code, "created": time.time()}
        packs = (pack.model_copy(update=stamp | {"study_code": of_studies[pack.study]}) for pack in self.packs)
        return replace(self, packs=tuple(packs))

    def without_data(self, data_ids: set[str]) -> "PackPlan":
        """Less the runs that need these, and any pack that had no others."""
        kept = {pack.id: tuple(m for m in pack.members if m.data_ids.isdisjoint(data_ids)) for pack in self.packs}
        gone = {pack.id for pack in self.packs if not kept[pack.id] and all(one.id in data_ids for one in pack.data)}
        packs = (
            pack.model_copy(update={"members": kept[pack.id], "after": tuple(a for a in pack.after if a not in gone)})
            for pack in self.packs
            if pack.id not in gone
        )
        return replace(self, packs=tuple(packs))

    def basis(self) -> str:
        """What its estimates come from."""
        measured = {name: speed.measured_runs for name, speed in self.speeds.items()}
        sources = [f"{runs} finished runs on {name}" for name, runs in measured.items() if runs]
        if assumed := [name for name, runs in measured.items() if not runs]:
            sources.append(f"FLOPs at an assumed rate on {', '.join(assumed)}")
        text = f"from {' and '.join(sources)}"
        if any(member.settings.get("command") for pack in self.packs for member in pack.members):
            text += "; a command counts as its `minutes` until it has run"
        return text
