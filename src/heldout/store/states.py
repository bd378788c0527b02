"""The state of each run. The dry run, `status`, the status page and the report all read this."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from heldout.specs.measures import Measure
from heldout.store.choices import read_choices
from heldout.store.claims import Claim, Holder, claims_in
from heldout.store.files import Record, names_in
from heldout.store.layout import Store
from heldout.store.packs import Pack, pack_folders
from heldout.store.results import ENDED, Progress, Result, finished_content, progress_file, read_result
from heldout.store.stamps import save_stamps, unchanged
from heldout.study.loading import Study
from heldout.study.runs import Run, run_id_of, work_id

State = Literal["finished", "diverged", "leaked", "running", "queued", "failed", "interrupted", "lost", "new"]


class Ledger(Record):
    """Runs seen finished. It is written anew by every invocation, so a purge by age takes it last."""

    runs: list[str]


@dataclass(frozen=True)
class Status:
    state: State
    cause: str = ""
    result: Result | None = None
    progress: Progress | None = None
    holder: Holder | None = None
    log: Path | None = None

    @property
    def is_done(self) -> bool:
        return self.state in ENDED


_DONE = {"finished": Status("finished"), "diverged": Status("diverged")}  # a leaked run is read, for its cause
_CANCELLED = Status("interrupted", "cancelled before it began")


def _noted_finished(store: Store) -> set[str]:
    ledgers = filter(None, (Ledger.read(store.ledger(study)) for study in names_in(store.studies)))
    spans = (span for folder in pack_folders(store) for start in folder.starts() for span in start.spans)
    return {
        *(run for ledger in ledgers for run in ledger.runs),
        *(span.work for span in spans if span.outcome in ENDED),
    }


def ever_finished(store: Store) -> set[str]:
    """Runs whose result anyone could have seen, even if it has since been purged or set aside."""
    return {
        *_noted_finished(store),
        *(run for run in names_in(store.runs) if store.result(run).exists()),
        *(path.parents[2].name for path in store.runs.glob("*/set-aside/*/result.json")),
    }


class Survey:
    def __init__(
        self,
        store: Store,
        study: Study,
        queued: Mapping[str, str],
        glance: bool = False,
        brief: bool = False,
        rounds: Sequence[str] | None = None,
    ) -> None:
        """`queued` maps the runs in live Slurm jobs to those jobs. At a `glance`, unchanged results are not read.

        A `brief` survey checks every file, but keeps only the end of a finished curve, and no scored measure's result.
        """
        self.store, self.study, self.queued, self.is_brief = store, study.name, queued, brief
        self.decided, self.rounds = study, rounds
        known = unchanged(store, study.name) if glance else {}
        self.statuses = {work: _DONE[ended] for work, ended in known.items() if ended in _DONE}
        self._on_disk: dict[str, Status] = {}
        self.refresh(queued)

    def refresh(self, queued: Mapping[str, str], only: Collection[str] | None = None) -> None:
        """Look again at all that had not finished, or at `only` those of them."""
        if only is None or any(map(self.decided.open_decisions, self.decided.runs)):
            self.choices = read_choices(self.store, self.study)
            self.decided = self.decided.chosen(self.choices)
        self.statuses = {work: status for work, status in self.statuses.items() if status.is_done}
        self.runs = self.decided.runs
        if (rounds := self.rounds) is not None:
            self.runs = sorted((run for run in self.runs if run.round in rounds), key=lambda r: rounds.index(r.round))
        self.queued = dict(queued)
        for run in self.runs:
            if run.is_waiting and all(jobs := [queued.get(one.id, "") for one in self.decided.possible([run])]):
                self.queued[run.id] = jobs[0]
        if only is None:
            vars(self).pop("_never_begun", None)
        works = (work for run in self.runs for work in run.works())
        for work in dict.fromkeys(works):
            if work not in self.statuses or not self.statuses[work].is_done:
                if only is None or work in only or work not in self._on_disk:
                    self._on_disk[work] = self._status(work)
                self.statuses[work] = self._in_queue(work, self._on_disk[work])

    def result(self, work: str) -> Result | None:
        status = self.statuses[work]
        return status.result or (read_result(self.store, work) if status.is_done else None)

    def distinct(self) -> list[Run]:
        """Each run once, in its first place."""
        first: dict[str, Run] = {}
        for run in self.runs:
            first.setdefault(run.id, run)
        return list(first.values())

    def remaining(self) -> list[Run]:
        return [run for run in self.distinct() if not self.statuses[run.id].is_done]

    def remaining_measures(self, run: Run) -> list[Measure]:
        return [measure for measure in run.measures if not self.statuses[work_id(run.id, measure)].is_done]

    def unfinished(self) -> list[Run]:
        """Runs with training or measures still to do."""
        return [run for run in self.distinct() if not self.statuses[run.id].is_done or self.remaining_measures(run)]

    def save_ledger(self) -> None:
        finished = {run.id for run in self.runs if self.statuses[run.id].is_done}
        earlier = Ledger.read(path := self.store.ledger(self.study))
        Ledger(runs=sorted(finished.union(earlier.runs if earlier else ()))).write(path)
        save_stamps(self.store, self.study, {work: one.result for work, one in self.statuses.items() if one.result})

    @cached_property
    def _never_begun(self) -> dict[str, Status]:
        """Runs whose latest pack failed as a whole, as when its node showed no GPU, or in which they were cancelled."""
        found: dict[str, Status] = {}
        for folder in pack_folders(self.store):
            problem = starts[-1].problem if (starts := folder.starts()) else ""
            cancelled, rows = folder.cancelled(), folder.accounting().rows
            is_all_cancelled = bool(rows) and rows[-1]["State"].startswith("CANCELLED")
            pack = Pack.read(folder.file) if problem or cancelled or is_all_cancelled or found else None
            for member in pack.members if pack else ():
                found.pop(member.run_id, None)
                if member.run_id in cancelled or (is_all_cancelled and not problem):
                    found[member.run_id] = _CANCELLED
                elif problem:
                    found[member.run_id] = Status("failed", problem, log=folder.pool_log)
        return found

    @cached_property
    def _once_finished(self) -> set[str]:
        return _noted_finished(self.store)

    def _status(self, work: str) -> Status:
        trained = self.statuses.get(run_id_of(work))
        if content := finished_content(self.store, work, trained.result if trained else None):
            if self.is_brief and content.get("measure") and content["outcome"] == "finished" and self._is_scored(work):
                return _DONE["finished"]
            result = Result.model_validate(content | {"curve": content["curve"][-1:]} if self.is_brief else content)
            return Status(result.outcome, result.cause, result, log=result.path(self.store, "log.txt"))
        attempts = claims_in(self.store.attempts(work))
        return self._attempted(work, attempts) if attempts else self._unattempted(work)

    def _is_scored(self, work: str) -> bool:
        return os.access(f"{self.store.runs}/{work}/evaluation.json", os.F_OK)

    def _in_queue(self, work: str, status: Status) -> Status:
        job = self.queued.get(run_id_of(work))
        failed_there = status.state == "failed" and status.holder and status.holder.job == job
        if job and status.state != "running" and not (status.is_done or failed_there or status is _CANCELLED):
            why = getattr(job, "reason", "")  # an id that comes from squeue has one
            return replace(status, state="queued", cause=f"in job {job}" + (f", which waits: {why}" if why else ""))
        return status

    def _attempted(self, work: str, attempts: list[Claim]) -> Status:
        last = attempts[-1]
        progress = next(filter(None, (Progress.read(progress_file(one)) for one in reversed(attempts))), None)
        status = Status("running", "", None, progress, last.holder(), last.log)
        if last.is_live():
            return status
        if read_result(self.store, work):  # it finished since the first look
            return self._status(work)
        ending = last.ending()
        if ending and ending.outcome == "failed":
            return replace(status, state="failed", cause=ending.cause)
        if self.store.result(work).exists() and (ending is None or ending.outcome != "stopped"):
            return replace(status, state="lost", cause="its result or predictions are damaged")
        if ending and ending.outcome != "stopped":
            return replace(status, state="lost", cause="it had finished, and its result is gone")
        return replace(status, state="interrupted", cause=ending.cause if ending else "its worker vanished")

    def _unattempted(self, work: str) -> Status:
        if self.store.set_aside(run_id_of(work)).exists():
            return Status("new", "set aside by `heldout rerun`")
        if work in self._once_finished or self.store.result(work).exists():
            return Status("lost", "it had finished, and its files are gone")
        return self._never_begun.get(work, Status("new"))
