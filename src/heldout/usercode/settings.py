"""Settings that hold a user's Python file, frozen as text."""

import json
from typing import Any, Self

from pydantic import Field

from heldout.settings.base import Items, Mistake
from heldout.settings.kinds import Kind
from heldout.settings.named_files import Surroundings, cached
from heldout.usercode.files import import_name, read_code, read_helpers, require_listed
from heldout.usercode.isolation import NoAnswer, isolated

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

    def frozen(self, around: Surroundings, function: str) -> Self:
        """With its code, and its settings as its own `Settings` reads them. Its file must define `function`."""
        key = " ".join(["module", self.file, json.dumps(self.settings), *self.files])
        pinned = around.recall(key, lambda: self._read(around, function))
        return self.model_copy(update={"helpers": {}} | pinned | {"folder": str(around.folder)})

    def _read(self, around: Surroundings, function: str) -> dict[str, Any]:
        source = read_code(around.folder / self.file, "file")
        fields: dict[str, Any] = {"file": self.file, "source": source, "settings": self.settings}
        if helpers := read_helpers(around.folder, self.file, self.files):
            fields["helpers"] = helpers
        require_listed(around.folder, self.file, source, helpers)
        question = "heldout.usercode.loading:typed_settings", UserCode(**fields, folder=str(around.folder)), function
        try:
            typed = cached([function, fields], lambda: isolated(*question, seconds=_IMPORT_SECONDS))
        except NoAnswer as error:
            raise Mistake(f"did not finish being imported: {error}. It should only define things.", "file") from None
        return fields | {"settings": typed}
