"""The last words of an invocation: what did not finish, why, and what to do."""

from collections.abc import Sequence
from pathlib import Path

from heldout.control.launch import Launch
from heldout.data.datasets import stored_dataset
from heldout.report import progress
from heldout.store.files import tail
from heldout.store.packs import Pack, PackFolder
from heldout.store.states import Survey

_TAIL_LINES, _TAIL_BYTES = 5, 10_000


def closing_words(launch: Launch, step_logs: Sequence[Path]) -> list[str]:
    """Nothing if all that was asked for is finished."""
    surveys = [Survey(launch.store, one.decided, {}, rounds=one.rounds) for one in launch.surveys.values()]
    unfinished = {one.id for survey in surveys for one in survey.decided.possible(survey.unfinished())}
    if not unfinished:
        return []
    lines = [line for survey in surveys for line in ("", *progress.remaining(survey))]
    lines += [_tail(log) for log in step_logs if log.stat().st_size]
    store, packs = launch.store, launch.pack_plan.packs
    unmade = {pack.id for pack in packs if not all(stored_dataset(store, settings.id) for settings in pack.data)}
    for pack in packs:
        if pack.id in unmade or any(member.run_id in unfinished for member in pack.members):
            what = "The data of round" if pack.id in unmade else "Round"
            lines.append(f"{what} {pack.round}: {_what_happened(PackFolder(store.pack(pack.id)), pack, unmade)}")
    lines += launch.reasons_held_back()
    return [*dict.fromkeys(lines), "Type the same command to go on. No finished run is trained again."]


def _what_happened(folder: PackFolder, pack: Pack, unmade_data: set[str]) -> str:
    starts, rows = folder.starts(), folder.accounting().rows
    ended = f"job {rows[-1]['JobIDRaw']} ended as {rows[-1]['State']}" if rows else "its pack ended early"
    if starts:
        return f"{ended}. {starts[-1].problem} Log: {folder.pool_log}".replace("  ", " ")
    if folder.job_ids():
        return f"{ended} before any run began. Logs: {folder.path}"
    if folder.output.exists() and (said := _tail(folder.output)):
        return f"did not start. {said}"
    if unmade_data.intersection(pack.after):
        return "did not start. It waits for its data."
    if pack.decisions and pack.after:
        return "its judged seeds did not start. They wait for every tuning run."
    if pack.after:
        return "did not start. It waits for earlier rounds; rounds=NAME runs it regardless."
    return "did not start."


def _tail(log: Path) -> str:
    return "\n".join(tail(log, _TAIL_BYTES).splitlines()[-_TAIL_LINES:])
