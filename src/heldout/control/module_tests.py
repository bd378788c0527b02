"""Test users' code in processes of its own: the shared tests before training, and the audit of stored weights."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from heldout.errors import HeldoutError, count, some
from heldout.settings.base import digest
from heldout.settings.named_files import cached
from heldout.specs.design import Design
from heldout.store.code_hash import outside_hash, source_hash
from heldout.store.layout import Store
from heldout.store.packs import needs_own_process
from heldout.store.results import WEIGHTS, leak_cause, read_result
from heldout.study.loading import Study
from heldout.study.runs import Run, RunSettings
from heldout.usercode.findings import Findings
from heldout.usercode.isolation import isolated

_SECONDS = 900
_MOST_AT_ONCE = 4


class _NoPass(Exception):
    """Carries findings past the cache: a failure may be the machine's, and gone the next time."""


def tested(runs: Iterable[Run]) -> list[tuple[str, Findings]]:
    """Each distinct design of each arm that has a user's code."""
    recipes = {(run.arm, run.recipe): run.settings for run in runs if run.settings.modules()}
    keys = {(arm, _key(settings)): settings for (arm, _), settings in recipes.items()}
    designs = {key: settings for (_, key), settings in keys.items()}
    with ThreadPoolExecutor(min(_MOST_AT_ONCE, os.cpu_count() or 1)) as threads:
        found = dict(zip(designs, threads.map(lambda key: _findings(key, designs[key]), designs), strict=True))
    return [(arm, found[key]) for arm, key in keys]


def check_modules(study: Study) -> list[str]:
    """For `heldout check`: a line for each arm, or an error that names all that fail."""
    lines, failed = [], False
    for arm, found in tested(study.runs):
        if problems := found.faults + found.leaks:
            lines.append(_located(study, arm, "fails the shared tests", problems))
            failed = True
        else:
            lines.append(f"{arm} passes the shared tests, with {found.parameters:,} parameters in its blocks.")
        if found.notes:
            lines.append(_located(study, arm, "note", found.notes))
    if failed:
        raise HeldoutError("\n".join(dict.fromkeys(lines)))
    return list(dict.fromkeys(lines))


def require_no_leak(to_train: Iterable[tuple[Study, list[Run]]]) -> list[str]:
    """Returns warnings. Any other fault may come from the made-up examples, and cannot make a score wrong."""
    leaks, warnings = [], []
    for study, runs in to_train:
        for arm, found in tested(runs):
            if found.leaks:
                leaks.append(_located(study, arm, "fails the shared tests", found.leaks))
            elif problems := found.faults + found.notes:
                warnings.append(_located(study, arm, "warning", problems))
    if leaks:
        closing = (
            "Nothing was started, since a model that reads later tokens or other examples gets a false score. "
            "Correct the module or remove its runs, then try `heldout check`."
        )
        raise HeldoutError("\n".join([*dict.fromkeys(leaks), closing]))
    return list(dict.fromkeys(warnings))


def own_parameters(settings: RunSettings) -> int | None:
    """Those that no formula gives, if the design has passed the tests before. It starts no process."""

    def untested() -> Any:
        raise _NoPass

    with suppress(_NoPass):
        return int(cached(_key(settings), untested)["own_parameters"])
    return None


def _located(study: Study, arm: str, words: str, problems: list[str]) -> str:
    return str(study.document.error(("arms", arm), f"{words}: {'; '.join(problems)}."))


def _key(settings: RunSettings) -> str:
    """All that the findings depend on."""
    design = settings.model_dump(mode="json", include=set(Design.model_fields) - {"seed"})
    outside = [outside_hash(type(part)) for part in settings.modules() if not part.is_built_in()]
    return digest(
        ["shared tests", design, bool(settings.data.window), settings.train.precision, outside, source_hash()]
    )


def _findings(key: str, settings: RunSettings) -> Findings:
    def passed() -> dict[str, Any]:
        found = isolated(
            "heldout.scoring.conformance:findings", settings.model_copy(update={"seed": 0}), seconds=_SECONDS
        )
        if found.leaks or found.faults:
            raise _NoPass(found)
        return asdict(found)

    try:
        return Findings(**cached(key, passed))
    except _NoPass as failure:
        return cast(Findings, failure.args[0])
    except HeldoutError as error:
        return Findings(faults=[f"it could not be tested: {error}"])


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
