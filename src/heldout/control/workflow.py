"""What the Snakefile asks of heldout. No finished run is ever a rule's output: Snakemake deletes those.

The rules pass only markers, under a folder named for the invocation, so Snakemake's own bookkeeping never
decides what is done. A link there leads to each pack's folder, which keeps the user's paths out of
wildcards and shell lines.
"""

import atexit
import io
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.cluster import slurm
from heldout.errors import HeldoutError, explained
from heldout.store.packs import Pack, PackFolder

if TYPE_CHECKING:
    from heldout.control.launch import Launch
    from heldout.control.watch import Watch

WORK = Path(".snakemake/heldout")
BRIEF = f"{WORK}/invocations/{{invocation}}/brief.json"
DATA_READY = f"{WORK}/invocations/{{invocation}}/data/{{data}}.ready"
EVALUATED = f"{WORK}/invocations/{{invocation}}/evaluated"
AGGREGATED = f"{WORK}/invocations/{{invocation}}/aggregated"
PACK_FOLDER = f"{WORK}/packs/{{pack}}"
PACK_ENDED = f"{WORK}/packs/{{pack}}.ended"
_JOB_LOGS = f"{WORK}/slurm/rule_train/{{pack}}"  # where the Slurm profile has the plugin put them


class Invocation:
    """Does nothing until the default target asks for its inputs.

    Every job parses the Snakefile again on its node, where it must read nothing but its pack.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self.workflow, self.config = workflow, config
        self.watch: Watch | None = None

    @cached_property
    def launch(self) -> "Launch":
        from heldout.control.launch import Launch
        from heldout.control.options import as_typed, load_options

        workflow = self.workflow
        with explained():
            options = load_options(as_typed(self.config, sys.argv))
            launch = Launch(options, workflow.resource_settings.cores or 1)
            if launch.placement.site:
                workflow.register_resource("queued_jobs", launch.placement.site.max_jobs)
            if workflow.executor_plugin is None or workflow.dryrun or workflow.touch:
                with redirect_stdout(io.StringIO()) as said:
                    launch.preview()
                # Last, so that Snakemake's list of jobs does not bury it; and apart from output such as --dag's.
                is_listing = workflow.executor_plugin is None
                atexit.register(print, f"\n{said.getvalue()}", end="", file=sys.stderr if is_listing else sys.stdout)
            elif options.cluster == workflow.local_exec:
                raise HeldoutError(
                    "The profile and the executor disagree about using Slurm. Use `--profile slurm` for a "
                    "cluster or `--cores N` for this machine, without --executor or --configfile."
                )
            else:
                launch.prepare(wait=True)
        return launch

    @cached_property
    def packs(self) -> dict[str, Pack]:
        return {pack.id: pack for pack in self.launch.pack_plan.packs} if self.workflow.is_main_process else {}

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.launch.data_needed()

    def _path(self, pattern: str, **more: str) -> str:
        return pattern.format(invocation=self.launch.pack_plan.id, **more)

    def targets(self, _: Any) -> list[str]:
        return [*self.ended_packs(_), self._path(AGGREGATED)]

    def ended_packs(self, _: Any) -> list[str]:
        return [PACK_ENDED.format(pack=pack) for pack in self.packs]

    def prerequisites(self, wildcards: Any) -> list[str]:
        if (pack := self.packs.get(wildcards.pack)) is None:
            return []
        data = sorted({id_ for member in pack.members for id_ in member.data_ids}.intersection(self.data))
        return [*(self._path(DATA_READY, data=id_) for id_ in data), *(PACK_ENDED.format(pack=p) for p in pack.after)]

    def _pack(self, id_: str) -> Pack:
        return self.packs.get(id_) or PackFolder(Path(PACK_FOLDER.format(pack=id_))).read()

    def pack_folder(self, wildcards: Any) -> str:
        return PACK_FOLDER.format(pack=wildcards.pack)

    def threads(self, wildcards: Any) -> int:
        pack = self._pack(wildcards.pack)
        return 1 if pack.request else pack.cores

    def resources(self) -> dict[str, Any]:
        """The train rule's resources, each a function of its wildcards."""
        fields = {
            "slurm_partition": "partition",
            "slurm_account": "account",
            "qos": "qos",
            "constraint": "constraint",
            "gres": "gres",
            "cpus_per_task": "cores",  # `threads` would be cut to the login node's cores
            "mem_mb": "memory_mb",
            "runtime": "minutes",
            "nodes": "nodes",
        }

        def extra(wildcards: Any) -> str | None:
            request = self._pack(wildcards.pack).request
            return " ".join(slurm.flags(slurm.extra_options(request))) if request else None

        def getter(field: str) -> Any:
            unasked = 0 if field in ("memory_mb", "minutes") else None  # Snakemake converts these two's units
            return lambda wildcards: getattr(self._pack(wildcards.pack).request, field, unasked)

        return {name: getter(field) for name, field in fields.items()} | {
            "slurm_extra": extra,
            "queued_jobs": 1,
        }

    def start(self) -> None:
        from heldout.control.rule_commands import Brief
        from heldout.control.watch import Watch

        # A script's background command starts with SIGINT ignored, and that is the one way to stop in order.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        launch, store = self.launch, self.launch.store
        with explained():
            frozen = [str(store.frozen_study(study.name, study.sha256)) for study in launch.studies]
            brief = Brief(results=str(store.root), mirror=launch.options.mirror, studies=frozen, data=self.data)
            brief.write(Path(self._path(BRIEF)))
            for id_, pack in self.packs.items():
                folder = PackFolder(store.pack(id_))
                _link(PACK_FOLDER.format(pack=id_), folder.path)
                if pack.request:
                    _link(_JOB_LOGS.format(pack=id_), folder.job_logs)
        if self.packs:
            print(f"Live status: {', '.join(str(store.status_page(s.name)) for s in launch.studies)}", flush=True)
            self.watch = Watch(launch)
            self.watch.start()

    def finish(self, succeeded: bool) -> None:
        """A failed pack blocks the last rules even with keep-going, so their work is then done here."""
        from heldout.control.outcome import closing_words
        from heldout.control.rule_commands import run_step, summary_file

        launch, brief = self.launch, Path(self._path(BRIEF))
        if self.watch:
            self.watch.stop()
        with explained():
            if not succeeded:
                run_step("aggregate", brief)
            left = closing_words(launch, sorted(brief.parent.rglob("*.log")) if not succeeded else [])
            print("", summary_file(brief).read_text(), *left, sep="\n", flush=True)
            launch.release()
        if succeeded:
            shutil.rmtree(brief.parent)
        if left or not succeeded:
            sys.exit(1)


def _link(name: str, target: Path) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(target)
