"""Defaults that have changed between releases. A study on record keeps those that it was recorded with.

A settings class's own default never changes, since ids leave out the settings that have it. A later default is filled
into the study file as it loads, as if the user had written it.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    key: str  # dotted, with * for every name or entry, as in hypotheses.*.rule
    earlier: Any  # as a user would write it, as is `later`
    later: Any


# Only ever add to its end: a study's edition is how many of these there were when it was first registered.
CHANGES: tuple[Change, ...] = ()


def latest_edition() -> int:
    return len(CHANGES)


def with_defaults(content: Any, edition: int) -> Any:
    for change in reversed(CHANGES[:edition]):
        content = _filled(content, change.key.split("."), change.later)
    return content


def kept_defaults(content: Any, edition: int) -> dict[str, Any]:
    """The earlier defaults that hold for this file, and would not for a new study. By key."""
    return {
        change.key: change.earlier
        for change in reversed(CHANGES[edition:])
        if _filled(content, change.key.split("."), change.later) != content
    }


def _filled(content: Any, path: list[str], value: Any) -> Any:
    """A copy with `value` wherever the file leaves that key out."""
    key, *rest = path
    if key == "*" and isinstance(content, list):
        return [_filled(entry, rest, value) for entry in content]
    if not isinstance(content, dict):
        return content
    if key == "*":
        return {name: _filled(entry, rest, value) for name, entry in content.items()}
    if not rest:
        return content if key in content else content | {key: value}
    if key not in content and "*" in rest:
        return content
    return content | {key: _filled(content.get(key, {}), rest, value)}
