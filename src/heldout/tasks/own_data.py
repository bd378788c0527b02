"""Tests that read the user's own files, and the doubts that such files raise."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from heldout.errors import HeldoutError
from heldout.tasks.base import Task


class Doubt(HeldoutError):
    """The files can be read, but probably not as they are meant. Its text names the key that settles it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} To read it as it is, and keep any runs made on it so, add `as_is: true`.")
        self.cause = cause


class OwnData(Task):
    is_read_first = True
    trains_on: ClassVar[str]  # the key of the files that `train` may name

    as_is: bool = False
    """Go on in spite of doubts about the files, which the report then shows. It changes no run's id."""

    @model_validator(mode="before")
    @classmethod
    def _train_files(cls, given: Any) -> Any:
        """Under a test, `train` holds training settings, unless it names files."""
        train = given.get("train") if isinstance(given, dict) and cls.trains_on not in given else None
        if isinstance(train, str | list) or (isinstance(train, dict) and "path" in train):
            return {cls.trains_on if name == "train" else name: value for name, value in given.items()}
        return given

    def doubt(self, cause: str, notes: list[str]) -> None:
        if not self.as_is:
            raise Doubt(cause)
        notes.append(f"the data is in doubt. {cause}")

    def identity(self) -> dict[str, Any]:
        return Task.identity(self.model_copy(update={"as_is": False}))

    def as_recorded(self) -> Self:
        """A record lists every key, so one without `as_is` is from a release that doubted nothing."""
        return self if "as_is" in self.model_fields_set else self.model_copy(update={"as_is": True})
