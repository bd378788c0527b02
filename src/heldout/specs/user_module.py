"""Settings of a part in the user's own Python file."""

import json
import subprocess
import sys
from typing import Any, Self

from pydantic import Field

from heldout.errors import HeldoutError
from heldout.settings.base import Mistake
from heldout.settings.named_files import Surroundings, cached
from heldout.settings.text_file import read_text
from heldout.specs.parts import Part

_MODULE_BYTES = 200_000
_IMPORT_SECONDS = 300


class UserModule(Part):
    kind: str = "module"
    file: str
    """Relative to the study file. It defines `build`, and `Settings` if it has any."""
    settings: dict[str, Any] = Field(default_factory=dict)
    source: str = ""
    """Filled in by heldout, and so frozen with each pack."""

    def identity(self) -> dict[str, Any]:
        return {"kind": self.kind, "source": self.source, "settings": self.settings}

    def is_own_code(self) -> bool:
        return True

    def resolved(self, around: Surroundings) -> Self:
        def inspected() -> dict[str, Any]:
            try:
                source = read_text(around.folder / self.file, _MODULE_BYTES)
            except HeldoutError as error:
                raise Mistake(str(error), "file") from None
            request = {"file": self.file, "source": source, "settings": self.settings}
            return request | {"settings": cached(request, lambda: _typed_settings(request))}

        return self.model_copy(update=around.recall(f"module {self.file} {json.dumps(self.settings)}", inspected))


def _typed_settings(request: dict[str, Any]) -> Any:
    """The module imports torch, so it is read in another process. With -P, it cannot import unfrozen neighbours."""
    command = [sys.executable, "-P", "-m", "heldout.models.user_module"]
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
