"""Check the settings given for a user's file. This runs its code, so it belongs in a process of its own."""

import traceback
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from heldout.errors import suggest
from heldout.settings.validation import explain
from heldout.specs.frozen_imports import FrozenImports
from heldout.specs.user_module import UserCode


def settings_for(module: ModuleType, given: UserCode) -> Any:
    return TypeAdapter(module.Settings).validate_python(given.settings) if hasattr(module, "Settings") else None


def describe(error: BaseException, file: str, *helpers: str) -> str:
    """With the line of the user's files where it arose."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(error.filename or file, error.lineno)] if isinstance(error, SyntaxError) else []
    own = [f"{name}:{line}" for name, line in places if name in (file, *helpers) and line]
    return f"{own[-1] if own else file}: {type(error).__name__}: {error}"


def inspected(given: UserCode, function: str) -> dict[str, Any]:
    """Its settings with their types and defaults, or the mistake in them."""
    file, settings = given.file, given.settings
    try:
        module = FrozenImports(given).main()
        if not callable(getattr(module, function, None)):
            return {"mistake": f"{file} defines no function `{function}`. Add one.", "at": ["file"]}
        typed: TypeAdapter[Any] = TypeAdapter(getattr(module, "Settings", dict))
        keys = typed.json_schema().get("properties", {})
    except (Exception, SystemExit) as error:
        return {"mistake": describe(error, *given.texts), "at": ["file"]}
    if unknown := [key for key in settings if key not in keys]:
        return {"mistake": f"is not a setting of {file}. {suggest(unknown[0], keys)}", "at": ["settings", unknown[0]]}
    try:
        return {"settings": typed.dump_python(typed.validate_python(settings), mode="json")}
    except ValidationError as failure:
        at, message = explain(failure.errors()[0])
        return {"mistake": message, "at": ["settings", *at]}
