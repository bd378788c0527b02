"""How the controller waits: for the jobs of an earlier command, and then for its own, whose progress it shows."""

import os
import signal
import threading
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from heldout.analysis.evaluation import Evaluator
from heldout.cluster import slurm
from heldout.control.aggregate import analyse
from heldout.control.launch import Plan, shared_jobs
from heldout.control.status import Lookout
from heldout.errors import HeldoutError, some
from heldout.report import progress
from heldout.report.progress import say
from heldout.report.status_page import write_status_page
from heldout.store.claims import HEARTBEAT_SECONDS

_POLL_SECONDS = 5, 30  # at first, and at most
_LOOKS_PER_QUEUE_QUERY = 3
# Snakemake's plugin waits for ever on a job that was preempted without requeue, or that Slurm has
# forgotten. It polls at least every 180 s, so a longer silence means that it will never notice.
_PREEMPTED_SECONDS, _SILENT_SECONDS = 25, 400


def outwait(plan: Plan) -> None:
    jobs, began = shared_jobs(plan, plan.jobs), time.monotonic()
    say(
        f"Job {some(jobs)} from an earlier command is still queued or running, and is not submitted "
        "again. Waiting for it, then going on. Ctrl-C leaves it running; `heldout cancel STUDY` stops it."
    )
    while jobs:
        time.sleep(min(max(_POLL_SECONDS[0], (time.monotonic() - began) / 20), _POLL_SECONDS[1]))
        try:
            jobs = shared_jobs(plan, slurm.live_jobs(plan.store))
        except slurm.SlurmError as error:
            say(f"Still waiting: {error}.")


class Watch(threading.Thread):
    """It also ends a hopeless wait. `awaiting_room` has the packs that are still to be sent."""

    def __init__(self, plan: Plan, awaiting_room: Collection[str]) -> None:
        super().__init__(daemon=True)
        self.plan, self.awaiting_room, self.over = plan, awaiting_room, threading.Event()
        evaluator = Evaluator(plan.store, plan.options.mirror)
        self.lookouts = [Lookout(part.study, plan.store, evaluator) for part in plan.studies.values()]
        self.queued: dict[str, str] = {}
        self.said: dict[str, str] = {}
        self.told: set[str] = set()  # why jobs wait
        self.busy_at = time.monotonic()

    def run(self) -> None:
        looks = 0
        while not self.plan.is_moved():
            with suppress(HeldoutError, OSError):  # a look that fails must not end the study
                if self.plan.options.cluster and looks % _LOOKS_PER_QUEUE_QUERY == 1:
                    self._look_at_queue()
                self._look_at_runs(speak=looks > 0)
            looks += 1
            if self.over.wait(HEARTBEAT_SECONDS):
                return
        self._interrupt()  # queued jobs could only fail

    def stop(self) -> None:
        self.over.set()
        self.join()
        if not self.plan.is_moved():  # or the page would go on saying that work is on its way
            with suppress(HeldoutError, OSError):
                for part in self.plan.studies.values():
                    write_status_page(analyse(self.plan.store, part.study, self.plan.options.mirror))

    def _look_at_runs(self, speak: bool) -> None:
        for lookout in self.lookouts:
            write_status_page(lookout.look(self.queued), started=True)
            study, line = lookout.study, progress.progress(lookout.survey)
            if speak and self.said.get(study.name) != line:
                self.said[study.name] = line
                say(f"{time.strftime('%T')} {line}")

    def _look_at_queue(self) -> None:
        packs = {pack.id: pack for pack in self.plan.packs}
        jobs = [job for job in slurm.queue() if job.pack in packs]
        self.queued = slurm.queued_runs({job.id: packs[job.pack] for job in jobs if job.is_live})
        for line in set(slurm.lines(job.id for job in jobs if job.is_live)) - self.told:
            self.told.add(line)
            say(line)
        if any(job.is_live for job in jobs) or self.awaiting_room or psutil.Process().children():
            self.busy_at = time.monotonic()
        preempted = any(job.state == "PREEMPTED" for job in jobs)
        if time.monotonic() - self.busy_at > (_PREEMPTED_SECONDS if preempted else _SILENT_SECONDS):
            say(f"A job {'was preempted and not requeued' if preempted else 'has vanished'}; no other is left.")
            self._interrupt()

    def _interrupt(self) -> None:
        if not self.over.is_set():
            self.over.set()
            os.kill(os.getpid(), signal.SIGINT)
