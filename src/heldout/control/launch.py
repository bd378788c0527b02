"""All that comes before the first job, whether Snakemake or `heldout submit` sends it.

`plan` only reads. `commit` takes the leases, downloads, registers and freezes the packs.
"""

import math
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from heldout.analysis.cost import cluster_node_hours, cost_lines, save_inventory
from heldout.analysis.registration import register
from heldout.cluster import preflight, slurm, waiting
from heldout.cluster.accounting import latest_accounting
from heldout.cluster.estimates import SECONDS_AROUND_RUNS
from heldout.control.arm_sizes import arm_sizes
from heldout.control.cautions import cautions
from heldout.control.code_version import code_version, study_version
from heldout.control.data_notes import notes_on as notes_on
from heldout.control.gates import gates
from heldout.control.module_tests import require_no_leak
from heldout.control.options import Options
from heldout.control.pack_plan import PackPlan, Placement
from heldout.data.datasets import StoredData, fetch_all, stored_dataset
from heldout.errors import HeldoutError, count, some, suggest
from heldout.report import progress
from heldout.report.progress import say
from heldout.store.claims import LAPSE_SECONDS, Claim, Holder, last_claim, take
from heldout.store.files import write_bytes
from heldout.store.frozen_files import keep
from heldout.store.layout import Store
from heldout.store.packs import Accounting, Pack, PackFolder
from heldout.store.results import WEIGHTS
from heldout.store.states import Survey
from heldout.study.loading import Study, load_study
from heldout.study.runs import Run, kept_files
from heldout.study.sameness import require_two_sides
from heldout.study.site import load_site

_ASK_FIRST_SECONDS = 2 * 3600
_POLL_SECONDS = 5, 30  # at first, and at most


def named_studies(options: Options) -> list[Study]:
    if not options.study:
        raise HeldoutError("No study is named. Pass --config study=NAME, or name one in config/config.yaml.")
    studies = [load_study(name) for name in options.study]
    if len({study.name for study in studies}) < len(studies):
        raise HeldoutError(f"Two of {some(options.study)} have the same name. Give each its own.")
    return studies


class Launch:
    def __init__(self, options: Options, cores: int = 1, studies: Sequence[Study] | None = None) -> None:
        """Reads and checks every file, and writes nothing. `studies` stand in for those that the options name."""
        self.options, self.store = options, Store(options.results)
        self.placement = Placement(options, load_site(Path(options.site)) if options.cluster else None, cores)
        self.pack_plan = PackPlan(self.placement)
        self.studies: list[Study] = []
        self.notes: dict[str, list[str]] = {}
        self.surveys: dict[str, Survey] = {}
        self.jobs: dict[str, Pack] = {}
        self.leases: list[Claim] = []
        self.last_leases: dict[str, int] = {}  # as planning found them
        self.held_back: dict[str, str] = {}  # why runs that remain are in no pack, by kind of cause
        self.awaiting_room: set[str] = set()  # packs that a full queue keeps out for now
        self.unavailable: set[str] = set()  # data sets
        self.waiting: dict[str, dict[str, str]] = {}  # by study: the rounds that wait for a verdict, and why
        self.closed: dict[str, dict[str, str]] = {}  # and those that it has ruled out
        self.add(named_studies(options) if studies is None else studies)

    def add(self, studies: Sequence[Study]) -> None:
        self.studies += studies
        rounds = [name for study in self.studies for name in study.round_order]
        for name in self.options.rounds or ():
            if studies and name not in rounds:
                raise HeldoutError(f"option rounds: there is no round '{name}'. {suggest(name, rounds)}")
        for study in studies:
            require_two_sides(study)
            if not self.options.rounds:
                self.waiting[study.name], self.closed[study.name] = gates(self.store, study, self.options.mirror)
            for name in self.rounds(study):
                self.placement.machine(study, name)
            self.notes[study.name] = [*notes_on(study, self.store), *self.closed.get(study.name, {}).values()]

    def rounds(self, study: Study) -> list[str]:
        wanted = self.options.rounds or set(study.round_order).difference(self.closed.get(study.name, ()))
        return [name for name in study.round_order if name in wanted]

    def preview(self, studies: Sequence[Study] | None = None) -> None:
        """The dry run."""
        self._survey(studies or self.studies, slurm.known_jobs(self.store), glance=True)
        for study in studies or self.studies:
            survey = self.surveys[study.name]
            sizes = arm_sizes(study, self.store, survey.runs, may_make=False)
            say("\n".join([*sizes, *cautions(study, self.store, survey.remaining(), may_make=False)]))
        self._pack(studies or self.studies, {})
        if studies is None:
            self.announce_packs()

    def prepare(self, *, wait: bool) -> None:
        self.plan(self.studies, wait=wait)
        self.commit()

    def plan(self, studies: Sequence[Study], *, wait: bool) -> None:
        """Settle what remains: with `wait`, once no earlier job has any of it, and else apart from what they have."""
        if self.options.cluster and not slurm.is_installed():
            raise HeldoutError("Slurm's sbatch is not on this machine. Run on a login node, or here with --cores N.")
        for study in studies:
            if (lease := last_claim(self.store.leases(study.name))) and lease.is_live():
                raise HeldoutError(_taken(study, lease))
            self.last_leases[study.name] = lease.number if lease else 0
        self._survey(studies, jobs := self._live_jobs())
        if wait and self._ours(jobs):
            self._survey(studies, jobs := self._outwait(jobs))
        self.pack_plan = replace(self.pack_plan, queued=tuple(jobs[job] for job in self._ours(jobs)))
        has_budget = self.options.cluster and any(study.settings.budget_node_hours is not None for study in studies)
        self._pack(studies, latest_accounting(self.store) if has_budget else {})

    def commit(self, only: Collection[str] | None = None, *, registers: bool = True) -> None:
        """`only` names the packs that will really be run."""
        needed = self.data_needed()
        if only is not None:
            self.pack_plan = self.pack_plan.only(only)
        self._require_go_ahead()
        self._require_acceptance()
        self._require_sound_modules()
        self._take_leases()
        self.store.create()
        self.pack_plan = self.pack_plan.without_data(self._fetch(needed))
        self._caution()
        self.announce_packs()
        if registers:
            self._freeze()

    def release(self) -> None:
        while self.leases:
            self.leases.pop().end("finished")

    def data_needed(self) -> dict[str, StoredData]:
        """The data sets that the packs use and the store lacks."""
        used = {id_ for pack in self.pack_plan.packs for member in pack.members for id_ in member.data_ids}
        tests: dict[str, StoredData] = {one.id: one for study in self.studies for _, one in study.data_sets()}
        tests |= {one.id: one for study in self.studies for one in study.benchmarks.values()}
        return {id_: tests[id_] for id_ in sorted(used) if not stored_dataset(self.store, id_)}

    def data_to_make_here(self) -> dict[str, StoredData]:
        return {id_: one for id_, one in self.data_needed().items() if id_ not in self.pack_plan.data_in_jobs()}

    def _take_leases(self) -> None:
        for study in self.studies:
            if not (lease := take(self.store.leases(study.name), Holder.of(os.getpid()))):
                raise HeldoutError(_taken(study, last_claim(self.store.leases(study.name))))
            self.leases.append(lease)
            lease.keep_beating()
            if lease.number != self.last_leases[study.name] + 1:
                raise HeldoutError(f"Another command ran {study.name} while this one planned. Type this one again.")

    def _live_jobs(self) -> dict[str, Pack]:
        try:
            return slurm.live_jobs(self.store)
        except slurm.SlurmError as error:
            raise HeldoutError(f"Earlier jobs may still be queued, and {error}. Try again once it answers.") from None

    def _ours(self, jobs: dict[str, Pack]) -> list[str]:
        wanted = {one.id for survey in self.surveys.values() for one in survey.decided.possible(survey.runs)}
        wanted |= {run.data_id for survey in self.surveys.values() for run in survey.runs}
        held = {job: [*(m.run_id for m in pack.members), *(one.id for one in pack.data)] for job, pack in jobs.items()}
        return [job for job, ids in held.items() if wanted.intersection(ids)]

    def _outwait(self, jobs: dict[str, Pack]) -> dict[str, Pack]:
        say(
            f"Job {some(self._ours(jobs))} from an earlier command is still queued or running, and is not submitted "
            "again. Waiting for it, then going on. Ctrl-C leaves it running; `heldout cancel STUDY` stops it."
        )
        began = time.monotonic()
        while self._ours(jobs):
            time.sleep(min(max(_POLL_SECONDS[0], (time.monotonic() - began) / 20), _POLL_SECONDS[1]))
            try:
                jobs = slurm.live_jobs(self.store)
            except slurm.SlurmError as error:
                say(f"Still waiting: {error}.")
        return jobs

    def _survey(self, studies: Sequence[Study], jobs: dict[str, Pack], glance: bool = False) -> None:
        self.jobs = jobs
        for study in studies:
            survey = Survey(self.store, study, slurm.queued_runs(jobs), glance, rounds=self.rounds(study))
            self.surveys[study.name] = survey

            def node_of(run: Run, study: Study = study) -> str:
                return self.placement.machine(study, run.round).name

            say(
                "\n".join(
                    [*self.notes[study.name], *progress.remaining(survey, node_of if self.options.cluster else None)]
                )
            )
            current = {run.id for run in study.possible_runs}
            for job, pack in jobs.items():
                if pack.study == study.name and any(member.run_id not in current for member in pack.members):
                    say(f"Job {job} has runs that the study file no longer lists. `heldout cancel STUDY` stops it.")
            for line in waiting.lines(job for job, pack in jobs.items() if pack.study == study.name):
                say(line)

    def _pack(self, studies: Sequence[Study], charged: dict[str, Accounting]) -> None:
        for study in studies:
            survey, budget = self.surveys[study.name], study.settings.budget_node_hours
            runs = [run for run in survey.unfinished() if run.id not in survey.queued and self._can_go(run, survey)]
            if budget is not None and self.options.cluster:
                spent = self._committed(study, charged)
                before = self.pack_plan.over_budget
                left = budget - spent if spent < budget else 0.0
                self.pack_plan = self.pack_plan.with_runs(survey.decided, survey, runs, left)
                if (held := self.pack_plan.over_budget - before) and math.isnan(spent):
                    self.held_back[study.name] = (
                        f"Records of {study.name}'s jobs are missing, so what it has spent is unknown and nothing is "
                        "submitted. Restore them (`heldout verify` names them), or remove budget_node_hours."
                    )
                elif held:
                    self.held_back[study.name] = (
                        f"{study.name} has spent or queued {spent:.3f} of its budget of {budget:g} node-hours, so "
                        f"{count(held, 'run')} will not be submitted. Raise budget_node_hours to go on."
                    )
            else:
                self.pack_plan = self.pack_plan.with_runs(survey.decided, survey, runs)

    def _committed(self, study: Study, charged: dict[str, Accounting]) -> float:
        """Node-hours of ended jobs, and all that queued or running ones are allowed."""
        live = [pack for pack in self.jobs.values() if pack.study == study.name]
        ended = cluster_node_hours(line for line in cost_lines(self.store, study, charged) if line.job not in self.jobs)
        return ended + sum(pack.most_node_hours for pack in live)

    def _can_go(self, run: Run, survey: Survey) -> bool:
        if why := self.waiting.get(survey.study, {}).get(run.round):
            self.held_back[why] = why
            return False
        result = survey.result(run.id)
        if result and result.outcome == "finished" and not result.path(self.store, WEIGHTS).exists():
            self.held_back["weights"] = (
                f"Runs such as {run.label} lack a measure, but their weights were not kept. "
                "Train them again with `heldout rerun`, or remove the measure."
            )
            return False
        return True

    def _fetch(self, needed: dict[str, StoredData]) -> set[str]:
        """Compute nodes have no internet, so downloads happen here. Returns the data sets that cannot be had."""
        problems: dict[str, str] = {}  # tests that need the same files are not tried twice
        for data_id, settings in needed.items():
            files = repr((settings.remote_files(), settings.hub_files()))
            try:
                if files not in problems:
                    fetch_all(self.store, settings, self.options.mirror)
            except HeldoutError as error:
                problems[files] = f"{error}\nThe runs that need no download go ahead."
            if files in problems:
                self.unavailable.add(data_id)
        self.held_back |= problems
        return self.unavailable

    def _require_go_ahead(self) -> None:
        seconds = sum(pack.seconds for pack in self.pack_plan.packs if pack.device == "cpu" and pack.members)
        if seconds > _ASK_FIRST_SECONDS and not self.options.go_ahead:
            raise HeldoutError(
                f"With no GPU this would take about {progress.duration(seconds)} ({self.pack_plan.basis()}), so "
                "nothing was started. Run it on GPU nodes with `snakemake --profile slurm`, try "
                "`--config study=quickstart`, or insist with `--config go_ahead=true`."
            )

    def _require_acceptance(self) -> None:
        longest = sorted(self.pack_plan.packs, key=lambda pack: pack.seconds)
        for (node, *_), request in {(pack.node, pack.nodes, pack.runs > 0): pack.request for pack in longest}.items():
            if request and (reason := preflight.refusal(node, request)):
                raise HeldoutError(f"{self.options.site}: Slurm would refuse the jobs. {reason}")

    def _to_train(self) -> list[tuple[Study, list[Run]]]:
        packed = {member.run_id for pack in self.pack_plan.packs for member in pack.members}
        left = ((study, self.surveys[study.name].remaining()) for study in self.studies)
        return [(study, [one for one in study.possible(runs) if one.id in packed]) for study, runs in left]

    def _require_sound_modules(self) -> None:
        for warning in require_no_leak(self._to_train()):
            say(warning)

    def _caution(self) -> None:
        """After the downloads, which the lengths of the examples may need."""
        for study, runs in self._to_train():
            for warning in cautions(study, self.store, runs, may_make=True):
                say(warning)

    def announce_packs(self) -> None:
        if packs := self.pack_plan.packs:
            work = self._work(packs, SECONDS_AROUND_RUNS)
            say(f"{count(len(packs), 'pack')}, about {work} ({self.pack_plan.basis()})")
        for pack in (pack for pack in packs if pack.data):
            hint = "" if pack.gpus == 0 else " With cpu_nodes in the site file, it would hold no GPU."
            say(f"One of them makes {pack.data[0].id} on {pack.node}, in about {self._work([pack])}.{hint}")
        if later := [pack for pack in packs if pack.decisions]:
            runs = count(sum(pack.runs for pack in later), "run")
            say(f"That includes {runs} waiting on a choice: about {self._work(later)}, if the dearest values win.")
        for reason in self.reasons_held_back():
            say(reason)

    def _work(self, packs: Sequence[Pack], around: float = 0) -> str:
        if self.options.cluster:
            return f"{sum(pack.node_hours for pack in packs):.2f} node-hours"
        return f"{progress.duration(around + sum(pack.seconds for pack in packs))} on this machine's {packs[0].device}"

    def reasons_held_back(self) -> Sequence[str]:
        return list(dict.fromkeys(self.held_back.values()))

    def _freeze(self) -> None:
        code, own = code_version(), {study.name: study_version(study.document.path) for study in self.studies}
        self.pack_plan = self.pack_plan.stamped(code, own)
        for study in self.studies:
            for path, content in study.frozen(self.store.frozen_study(study.name, study.sha256)).items():
                write_bytes(path, content)
            for folder, files in kept_files(study.possible(self.surveys[study.name].unfinished())):
                keep(self.store, Path(folder), files)
            register(self.store, study, self.rounds(study), code, own[study.name])
            self.surveys[study.name].save_ledger()
        for pack in self.pack_plan.packs:
            PackFolder(self.store.pack(pack.id)).freeze(pack)
        for study in self.studies:
            save_inventory(self.store, study)

    schedule = property(lambda self: self.pack_plan)  # its released name


def _taken(study: Study, lease: Claim | None) -> str:
    holder = lease.holder() if lease else None
    if holder is None:
        return f"Another command has just started {study.name}. Follow it with `heldout status`."
    where = "" if holder.is_in_sight() else f" If it died, its lease lapses within {LAPSE_SECONDS} seconds."
    return (
        f"{study.name} is already being run by process {holder.pid} on {holder.host}, so nothing was started. "
        f"Follow it with `heldout status STUDY --watch`, or stop it there with `kill -INT {holder.pid}` "
        f"and type this command again.{where}"
    )
