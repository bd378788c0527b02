"""Turn a YAML document into typed settings, or into errors that say what to write instead."""

import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from heldout.errors import HeldoutError, suggest
from heldout.settings.base import Mistake, Settings
from heldout.settings.yaml_file import Document, KeyPath

S = TypeVar("S", bound=Settings)

_MOST_SHOWN = 10
_MAPPING = "must hold keys and values, written as {key: value} or indented below it."
_MESSAGES = {
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "model_attributes_type": _MAPPING,
    "tuple_type": "must be a list. Write it like [a, b].",
    "too_short": "is empty. Give at least one entry.",
    "string_type": "must be text. Put it in quotes if it starts with a bracket.",
    "bool_parsing": "must be true or false.",
}


def validate(kind: type[S], document: Document) -> S:
    given = document.root.value
    if isinstance(given, dict):  # keys that start with x- are places to define anchors
        given = {key: value for key, value in given.items() if not key.startswith("x-")}
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        errors = failure.errors()
        # A list whose entries are all wrong is also reported as empty.
        errors = [error for error in errors if error["type"] != "too_short" or not error["input"]]
        lines = dict.fromkeys(str(document.error(*explain(error))) for error in errors[:_MOST_SHOWN])
        raise HeldoutError("\n".join(lines)) from None


def explain(error: ErrorDetails) -> tuple[KeyPath, str]:
    """The key path and plain wording of one of pydantic's errors."""
    at, given = error["loc"], error["input"]
    context: dict[str, Any] = error.get("ctx", {})
    if isinstance(mistake := context.get("error"), Mistake):
        return (*at, *mistake.at), str(mistake)
    if error["type"] == "missing":
        return at[:-1], f"'{at[-1]}' is missing. Add it."
    if given is None:
        return at, "has no value. Give it one, or remove the key."
    if error["type"] == "literal_error":
        choices = re.findall(r"'([^']+)'", context["expected"])
        return at, f"'{str(given)[:40]}' is not known. {suggest(str(given), choices)}"
    if error["type"] in _MESSAGES:
        return at, _MESSAGES[error["type"]]
    return at, f"{error['msg'].replace('Input should', 'must')}, not {str(given)[:40]}."
