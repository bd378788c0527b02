"""What the settings of every kind of test have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from heldout.study.model import Overrides
from heldout.study.settings import Count, Label, Natural, digest
from heldout.study.sources import Source, Surroundings


@dataclass(frozen=True)
class Size:
    """Rough figures for estimates, known before any data is made."""

    tokens: float  # in an average example
    answer_tokens: float
    vocabulary: int
    train: int  # examples
    scored: int


@dataclass(frozen=True)
class RemoteFile:
    url: str
    name: str  # its place in a mirror
    sha256: str


class DataSettings(Overrides):
    revision: ClassVar[int] = 1
    model_defaults: ClassVar[dict[str, Any]] = {}

    kind: str
    data_seed: Natural = 0
    """Seeds the examples and their split. All arms and training seeds share them."""
    max_scored: Count | None = None
    """Score a random sample of at most this many examples per set. Such scores are marked as capped."""
    withhold_until: Label | None = None
    """A hypothesis. This test's scores are shown only once it is supported."""

    def resolved(self, around: Surroundings | None = None) -> Self:
        """Only what decides the examples, in one spelling. Raises Mistake if they cannot be made."""
        return self.model_copy(update={"model": None, "train": None, "withhold_until": None})

    @property
    def has_familiar(self) -> bool:
        return True

    def remote_files(self) -> dict[str, RemoteFile]:
        """The public files needed, by the set that each becomes."""
        return {}

    def hub_files(self) -> list[tuple[Source, str]]:
        """The hub's files needed, each with its kind of repository."""
        return []

    def notes(self) -> list[str]:
        """What is allowed but easily unintended, given resolved settings."""
        return []

    def size(self) -> Size:
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        remote = {name: file.sha256 for name, file in self.remote_files().items()}
        return {"settings": super().identity(), "revision": self.revision, "remote": remote}

    @property
    def id(self) -> str:
        return f"{self.kind}-{digest(self.identity())[:12]}"


def with_train_files(given: Any, key: str) -> Any:
    """Under a test, `train` holds training settings. If it names files instead, they are moved to `key`."""
    train = given.get("train") if isinstance(given, dict) and key not in given else None
    if isinstance(train, str | list) or (isinstance(train, dict) and "path" in train):
        return {key if name == "train" else name: value for name, value in given.items()}
    return given
