"""`heldout follow-up`: draft a round that retests each lead on unused seeds, and add it to the study file."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from typing import Any

import yaml

from heldout.analysis.study import Analysis
from heldout.errors import HeldoutError
from heldout.settings.text_file import encoding_of
from heldout.settings.yaml_file import parse_yaml
from heldout.store.files import write_bytes
from heldout.study.comparisons import Comparison
from heldout.study.hypotheses import Side
from heldout.study.loading import Study, study_from


@dataclass(frozen=True)
class Draft:
    rounds: dict[str, Any]
    hypotheses: dict[str, Any]

    def text(self) -> str:
        return _block(vars(self))


def draft_follow_up(analysis: Analysis, seeds: int) -> Draft | None:
    study = analysis.study
    used = [run.seed for run in study.runs]
    used += [run.seed for record in analysis.registrations for runs in record.rounds.values() for run in runs]
    fresh = list(range(max(used) + 1, max(used) + 1 + seeds))
    round_ = _unused("follow-up", study.settings.rounds)
    lines: dict[tuple[str, str], dict[str, Any]] = {}
    hypotheses: dict[str, Any] = {}
    node = None
    for name, side, comparison in _open_leads(analysis):
        for cell in comparison.cells():
            overrides = _overrides(study, cell.round, cell.test, cell.arm, cell.seed)
            line = {"arms": [cell.arm], "tests": [cell.test], "seeds": list(fresh), **overrides}
            if lines.setdefault((cell.test, cell.arm), line) != line:
                raise HeldoutError(
                    f"Leads use '{cell.arm}' on '{cell.test}' with different overrides. Retest them by hand."
                )
            node = node or study.settings.rounds[cell.round].node
        given = study.document.root.value["hypotheses"][name]
        kept = {key: value for key, value in given.items() if key not in ("note", "exploratory", "wins_needed")}
        own = {"round": round_, "arm": _written(side), "tests": [comparison.test], "replicates": name}
        hypotheses[_unused(f"{name[:40]}-retest-{comparison.test[:40]}", {*study.plans, *hypotheses})] = kept | own
    if not hypotheses:
        return None
    return Draft({round_: ({"node": node} if node else {}) | {"runs": _merged(lines)}}, hypotheses)


def _open_leads(analysis: Analysis) -> list[tuple[str, Side, Comparison]]:
    """Leads that no hypothesis retests yet."""
    study, leads = analysis.study, []
    retested = {(p.replicates, c.test, c.arm.label) for p in study.plans.values() for c in p.comparisons}
    for name, plan in study.plans.items():
        sides = {side.label: side for side in study.settings.hypotheses[name].arm}
        for comparison in plan.comparisons:
            test, label = comparison.test, comparison.arm.label
            found = analysis.verdicts[name].tests[test].contrasts()
            if any(one.lead and one.arm.label == label for one in found) and (name, test, label) not in retested:
                leads.append((name, sides[label], comparison))
    return leads


def _overrides(study: Study, round_: str, test: str, arm: str, seed: int) -> dict[str, Any]:
    lines = study.settings.rounds[round_].runs
    line = next(line for line in lines if test in line.tests and arm in line.arms and seed in line.seeds)
    return line.model_dump(include={"model", "train"}, exclude_unset=True, exclude_none=True)


def _merged(lines: dict[tuple[str, str], dict[str, Any]]) -> list[dict[str, Any]]:
    """One line for the arms that share a test and overrides."""
    merged: dict[str, dict[str, Any]] = {}
    for (_, arm), line in lines.items():
        rest: dict[str, Any] = line | {"arms": []}
        merged.setdefault(repr(rest), rest)["arms"].append(arm)
    return list(merged.values())


def _written(side: Side) -> Any:
    start, to = (
        one and (one.arm if one.label == one.arm else one.model_dump(exclude_defaults=True))
        for one in (side.start, side.to)
    )
    return {"from": start, "to": to} if start else to


def _unused(name: str, taken: Collection[str]) -> str:
    return next(new for number in count(1) if (new := name if number == 1 else f"{name}-{number}") not in taken)


class _Dumper(yaml.SafeDumper):
    """Writes no anchors, and leaves unquoted the numbers that were read as text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return "tag:yaml.org,2002:str" if tag.endswith((":int", ":float", ":bool")) else tag

    def represent_data(self, data: Any) -> Any:
        return super().represent_data(str(data) if isinstance(data, int | float) else data)


def _block(content: Any, flow: bool | None = None) -> str:
    return yaml.dump(content, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=10**6)


def add_to_file(study: Study, draft: Draft) -> None:
    """Only inserts text. The result is loaded and compared with the original before it is saved."""
    path = study.document.path.resolve()
    raw = path.read_bytes()
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", raw.decode(encoding_of(raw)))[:-1]
    keys = study.document.root.children
    for key in sorted(("rounds", "hypotheses"), key=lambda key: -keys[key][0]):
        following = min((line for line, _ in keys.values() if line > keys[key][0]), default=len(lines) + 1)
        _insert(lines, key, keys[key][0] - 1, following - 1, getattr(draft, key))
    text = "".join(lines)
    if not _holds_both(study, draft, text):
        raise HeldoutError(f"{path}: its layout leaves no safe place to insert. Add this by hand:\n\n{draft.text()}")
    mode = path.stat().st_mode
    write_bytes(path, text.encode(encoding_of(raw)))
    path.chmod(mode)


def _insert(lines: list[str], key: str, start: int, end: int, entries: dict[str, Any]) -> None:
    newline = "\r\n" if lines[0].endswith("\r\n") else "\n"
    if braces := re.search(rf"{key}[\"']?\s*:\s*(&\S+\s+)?\{{", lines[start]):
        inside = _block(entries, flow=True).strip()[1:-1]
        lines[start] = f"{lines[start][: braces.end()]}{inside}, {lines[start][braces.end() :]}"
        return
    content = [i for i in range(start + 1, end) if lines[i].strip() and not re.match(r"\s*#|---|\.\.\.", lines[i])]
    if content:
        first = lines[content[0]]
        indent = first[: len(first) - len(first.lstrip())]
        added = "".join(f"{indent}{line}{newline}" for line in _block(entries).splitlines())
        lines[content[-1]] = lines[content[-1]].rstrip("\r\n") + newline + added


def _holds_both(study: Study, draft: Draft, text: str) -> bool:
    try:
        edited = study_from(parse_yaml(text, study.document.path)).settings
    except HeldoutError:
        return False
    new = {"rounds": set(draft.rounds), "hypotheses": set(draft.hypotheses)}
    is_added = all(names <= set(getattr(edited, key)) for key, names in new.items())
    return is_added and edited.model_dump(exclude=new) == study.settings.model_dump()
