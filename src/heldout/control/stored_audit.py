"""`heldout verify --audit`: test the stored weights of a study's runs for leaks."""

from dataclasses import dataclass, field

from heldout.errors import HeldoutError, count, some
from heldout.store.layout import Store
from heldout.store.packs import needs_own_process
from heldout.store.results import WEIGHTS, leak_cause, read_result
from heldout.study.loading import Study
from heldout.study.runs import Run
from heldout.usercode.isolation import isolated


@dataclass
class Audited:
    count: int = 0
    leaks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    without_weights: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        lines = [*self.leaks, *self.failures]
        if left := self.without_weights:
            lines.append(f"{count(len(left), 'run')} cannot be audited, having no stored weights: {some(left, 3)}.")
        return [*lines, f"Audited {count(self.count, 'model')}: {count(len(self.leaks), 'leak')}."]


def audit_stored(store: Store, study: Study, mirror: str | None) -> Audited:
    """It writes nothing. As in a pool, a user's code has a process to itself."""
    audited, stored = Audited(), list[Run]()
    for run in {run.id: run for run in reversed(study.runs)}.values():
        if (result := read_result(store, run.id)) and result.outcome != "diverged":
            if result.path(store, WEIGHTS).exists():
                stored.insert(0, run)
            else:
                audited.without_weights.insert(0, run.label)
    shared = [run for run in stored if not needs_own_process(run.settings)]
    for group in filter(None, [shared, *([run] for run in stored if needs_own_process(run.settings))]):
        try:
            found = isolated("heldout.worker.foreground:stored_leaks", store.root, [run.id for run in group], mirror)
        except HeldoutError as error:
            found = {run.id: str(error) for run in group}
        for run in group:
            if isinstance(leaks := found[run.id], str):
                audited.failures.append(f"{run.label} ({run.id}) could not be audited: {leaks}")
                continue
            audited.count += 1
            if leaks:
                audited.leaks.append(f"{run.label} ({run.id}): {leak_cause(leaks)}.")
    return audited
