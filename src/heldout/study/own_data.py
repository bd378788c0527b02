"""Settings of a test made from the user's own files."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from heldout.study.data import DataSettings, Size, with_train_files
from heldout.study.settings import Mistake, Number
from heldout.study.sources import AnySource, Surroundings


class Files(DataSettings):
    """TSV, CSV or JSONL files of inputs and targets, or files in SCAN's or COGS's format."""

    kind: Literal["files"]
    examples: AnySource
    """The file to train on. The key `train` may name it too."""
    held_out: AnySource
    familiar: AnySource | None = None
    familiar_share: Annotated[float, Field(ge=0, le=0.5), Number] = 0.05
    """Without a familiar file, this share of train is set aside."""
    header: bool | None = None
    """Whether the first row names the columns; by default, if it has names such as input and target."""
    separator: Literal["tab", ",", ";", "|"] | None = None
    """By default, the one that gives every row the same number of cells."""

    @model_validator(mode="before")
    @classmethod
    def _train_file(cls, given: Any) -> Any:
        return with_train_files(given, "examples")

    @property
    def has_familiar(self) -> bool:
        return bool(self.familiar or self.familiar_share)

    def resolved(self, around: Surroundings | None = None) -> Self:
        assert around
        given = {key: file for key in ("examples", "held_out", "familiar") if (file := getattr(self, key))}
        for key in (key for key, file in given.items() if file.hub):
            raise Mistake("must be a local file. Download it first.", key)
        keys = {"examples": "train"}  # as most people write it
        return super().resolved().model_copy(update={k: around.file(f, keys.get(k, k), k) for k, f in given.items()})

    def size(self) -> Size:
        return Size(tokens=40, answer_tokens=25, vocabulary=1000, train=20_000, scored=4000)  # a guess
