"""Settings of a part or a task in the user's own Python file."""

import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Self

from pydantic import Field

from heldout.errors import HeldoutError
from heldout.settings.base import Items, Mistake
from heldout.settings.kinds import Kind
from heldout.settings.named_files import Surroundings, cached
from heldout.settings.text_file import read_text
from heldout.specs.helper_files import MODULE_BYTES, import_name, imports_in_a_function, read_helpers, require_listed
from heldout.specs.parts import Part

_IMPORT_SECONDS = 300


class UserCode(Kind):
    kind: str = "module"
    file: str
    """Relative to the study file. It defines `build`, or `examples` for a test, and `Settings` if it has any."""
    files: Items[str] = ()
    """Python files, or folders of them, that it imports. They are frozen and hashed with it."""
    settings: dict[str, Any] = Field(default_factory=dict)
    source: str = ""
    """Filled in by heldout, and so frozen with each pack."""
    helpers: dict[str, str] = Field(default_factory=dict)
    """Filled in by heldout: the text of each of `files`."""
    folder: str = ""
    """Filled in by heldout: the study file's folder, from which nothing else may be imported."""

    def identity(self) -> dict[str, Any]:
        helpers = {import_name(path, self.file): text for path, text in self.helpers.items()}
        listed = {"helpers": helpers} if helpers else {}
        return {"kind": self.kind, "source": self.source, "settings": self.settings, **listed}

    @property
    def texts(self) -> dict[str, str]:
        """All of its code, by file."""
        return {self.file: self.source} | self.helpers

    def is_own_code(self) -> bool:
        return True

    def frozen(self, around: Surroundings, function: str, typed: Callable[[dict[str, Any]], Any]) -> Self:
        """With its code, and its settings as `typed` reads them. Its file must define `function`."""

        def inspected() -> dict[str, Any]:
            try:
                source = read_text(around.folder / self.file, MODULE_BYTES)
            except HeldoutError as error:
                raise Mistake(str(error), "file") from None
            helpers = read_helpers(around.folder, self.file, self.files)
            require_listed(around.folder, self.file, source, helpers)
            request: dict[str, Any] = {"file": self.file, "source": source, "settings": self.settings}
            request |= {"helpers": helpers} if helpers else {}
            return request | {"settings": cached([function, request], lambda: typed(request | place))}

        place = {"folder": str(around.folder)}
        key = " ".join(["module", self.file, json.dumps(self.settings), *self.files])
        return self.model_copy(update={"helpers": {}} | around.recall(key, inspected) | place)


class UserModule(UserCode, Part):
    @property
    def can_compile(self) -> bool | None:  # type: ignore[override]
        """The compiler makes a function's imports itself, and would read a helper from the disk."""
        return False if self.helpers and any(map(imports_in_a_function, self.texts.values())) else None

    def resolved(self, around: Surroundings) -> Self:
        return self.frozen(around, "build", _typed_settings)


def _typed_settings(request: dict[str, Any]) -> Any:
    return typed_by("heldout.models.user_module", request)


def typed_by(program: str, request: dict[str, Any]) -> Any:
    """The module may import torch, so it is read in another process. With -P, it cannot import unfrozen neighbours."""
    command = [sys.executable, "-P", "-m", program]
    try:
        done = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, timeout=_IMPORT_SECONDS
        )
        reply = json.loads(done.stdout.splitlines()[-1])
    except (subprocess.TimeoutExpired, IndexError, ValueError):
        raise Mistake("did not finish being imported. It should only define things.", "file") from None
    if "mistake" in reply:
        raise Mistake(reply["mistake"], *reply["at"])
    return reply["settings"]
