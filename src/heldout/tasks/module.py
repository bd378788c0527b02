"""A user's task in one Python file."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from heldout.errors import HeldoutError
from heldout.settings.base import Number, Settings
from heldout.settings.named_files import Surroundings
from heldout.specs.user_module import UserCode, typed_by
from heldout.tasks import remarks
from heldout.tasks.base import MayHaveLabels, Supply
from heldout.tasks.examples import Examples, set_familiar_aside

_PROGRAM = "heldout.tasks.own_examples"
_MOST_SECONDS = 3600


class ModuleTask(MayHaveLabels, UserCode):
    """A test in your own Python file, whose `examples(settings, split, rng)` yields inputs and targets."""

    is_read_first = True
    is_drawn = True

    kind: Literal["module"]
    familiar_share: Annotated[float, Field(ge=0, le=0.5), Number] = 0.05
    """This share of train is set aside as the familiar set."""

    def __hash__(self) -> int:
        return hash(self.id)  # its settings are a dictionary

    @property
    def has_familiar(self) -> bool:
        return self.familiar_share > 0

    def resolved(self, around: Surroundings | None = None) -> Self:
        assert around
        return super().resolved().frozen(around, "examples", partial(typed_by, _PROGRAM))

    def identity(self) -> dict[str, Any]:
        """Its code counts, and not where that lies."""
        own = {key: value for key, value in Settings.identity(self).items() if key not in UserCode.model_fields}
        return super().identity() | {"settings": own | UserCode.identity(self)}

    def sets(self, supply: Supply) -> dict[str, Examples]:
        made = self._yielded()
        made["train"], made["familiar"] = set_familiar_aside(made["train"], self.familiar_share, self.data_seed)
        return made

    def remarks(self, sets: dict[str, Examples]) -> list[str]:
        return [*remarks.remarks(sets), *remarks.no_familiar(sets) * self.has_familiar]

    def _yielded(self) -> dict[str, Examples]:
        """In another process, where the order of a set of strings is the same every time."""
        with TemporaryDirectory() as folder:
            command, request = [sys.executable, "-P", "-m", _PROGRAM, folder], self.model_dump_json().encode()
            environment = os.environ | {"PYTHONHASHSEED": "0"}
            try:
                done = subprocess.run(
                    command, input=request, capture_output=True, env=environment, timeout=_MOST_SECONDS
                )
            except subprocess.TimeoutExpired:
                raise HeldoutError(f"{self.file}: `examples` did not end within an hour.") from None
            if (problem := Path(folder, "problem")).exists():
                raise HeldoutError(json.loads(problem.read_bytes()))
            if done.returncode or not Path(folder, "held_out").exists():
                raise HeldoutError(f"{self.file}: its process ended early, with code {done.returncode}.")
            return {name: Examples.decode(Path(folder, name).read_bytes()) for name in ("train", "held_out")}
