"""Settings of a part in the user's own Python file."""

from typing import Self

from heldout.settings.named_files import Surroundings
from heldout.specs.parts import Part
from heldout.usercode.freezing import UserCode, imports_in_a_function


class UserModule(UserCode, Part):
    @property
    def can_compile(self) -> bool | None:  # type: ignore[override]
        """The compiler makes a function's imports itself, and would read a helper from the disk."""
        return False if self.helpers and any(map(imports_in_a_function, self.texts.values())) else None

    def resolved(self, around: Surroundings) -> Self:
        return self.frozen(around, "build")
