"""Each hypothesis's verdict with its standing: the content of verdicts.json."""

import json
from typing import Any

from heldout.analysis.evidence import Background, Lookup
from heldout.analysis.registration import StandingKind, looks, standings
from heldout.analysis.verdicts import Verdict, judge
from heldout.settings.base import Fields
from heldout.store.registrations import Registration
from heldout.study.loading import Study


class Registered(Fields):
    status: StandingKind
    why: str
    time: str | None
    hash: str | None
    commit: str | None
    study_commit: str | None = None
    amended_at: tuple[str, ...]
    original: Verdict | None  # of an amended hypothesis: its first rule, on the runs first registered


class RegisteredVerdict(Verdict):
    rounds: tuple[str, ...]
    replicates: str | None
    note: str
    looks: int = 1
    registration: Registered
    one_draw: tuple[str, ...] = ()  # the tests whose seeds all share their data


def judge_study(
    study: Study,
    records: list[Registration],
    lookup: Lookup,
    only: set[str] | None = None,
    background: Background | None = None,
    intact: int | None = None,
) -> dict[str, RegisteredVerdict]:
    judged, background = {}, background or Background(study)
    for name, standing in standings(study, records, intact).items():
        if only and name not in only:
            continue
        plan, first, original = standing.plan, standing.first, standing.original
        registered = Registered(
            status=standing.status,
            why=standing.why,
            time=first.time if first else None,
            hash=original.plan.fingerprint() if original else None,
            commit=first.code.commit if first else None,
            study_commit=first.study_code.commit if first else None,
            amended_at=standing.amended_at,
            original=judge(original.plan, lookup, background) if original and standing.status == "amended" else None,
        )
        judged[name] = RegisteredVerdict(
            **dict(judge(plan, lookup, background)),
            rounds=plan.rounds,
            replicates=plan.replicates,
            note=plan.note,
            looks=looks(plan, records),
            registration=registered,
            one_draw=tuple(test for test in plan.tests if test in study.tests and test not in background.draws),
        )
    return judged


def as_json(judged: dict[str, RegisteredVerdict]) -> str:
    content = {name: _rounded(one.model_dump(mode="json")) for name, one in judged.items()}
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def _rounded(value: Any) -> Any:
    """To ten decimals, which hides the last bits in which two machines' maths libraries differ."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 10) + 0.0 if isinstance(value, float) else value
