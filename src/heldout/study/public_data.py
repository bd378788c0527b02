"""Settings of the public benchmarks, with the upstream files pinned by commit and checksum."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from heldout.errors import suggest
from heldout.study.data import DataSettings, RemoteFile, Size
from heldout.study.settings import Mistake, Number, Settings, Whole
from heldout.study.sources import Surroundings

_SCAN = "https://raw.githubusercontent.com/brendenlake/SCAN/c4b756cbc010d75c912f16c42c8f15dc6b7e6c8f"
_COGS = "https://raw.githubusercontent.com/najoungkim/COGS/165a7b669eade971fa47bf568a2e51925360fed8/data"

SCAN_RULE_SPLITS = (
    "length",
    "addprim_jump",
    "addprim_turn_left",
    "template_around_right",
    "template_opposite_right",
    "template_right",
    "template_jump_around_right",
    "filler_num0",
    "filler_num1",
    "filler_num2",
    "filler_num3",
)
_SCAN_SIMPLE = {
    "train": (
        "simple_split/tasks_train_simple.txt",
        "941bb8a088c5f53ceff12fde902dc008933cf0c4203cc672c47b5f79d73262dd",
    ),
    "held_out": (
        "simple_split/tasks_test_simple.txt",
        "1fe1c8f5a19d0dc40e41bab94278f45f66f3dc415a978bd29855a23440610fc6",
    ),
}
_COGS_FILES = {
    "train": ("train.tsv", "220b3804b562c0156ee986eff1bdd15c27e52142549362a64f57baf86e304c78"),
    "familiar": ("test.tsv", "68f8e51e9f6d9cd22d64efe68dd21d7ea5ba327e9a2359481030161aea757035"),
    "held_out": ("gen.tsv", "d013d9eee0bafc153f8decc85f42814ac97260f84964d980e1e2b84577b82361"),
}


class UpstreamFile(Settings):
    path: Annotated[str, Field(pattern=r"^(\w[\w-]*/)*\w[\w.-]*$")]
    """Its path in SCAN's repository."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class UpstreamFiles(Settings):
    train: UpstreamFile
    held_out: UpstreamFile


class Scan(DataSettings):
    """SCAN: commands such as `jump twice`, and their actions."""

    kind: Literal["scan"]
    split: str
    """Upstream's name for the split."""
    familiar_share: Annotated[float, Field(ge=0, le=0.5), Number] = 0.05
    """The share of train set aside as the familiar set; 0 keeps the public train set whole."""
    augment: Annotated[int, Field(ge=0, le=10), Whole] = 0
    """Add this many copies of each primitive to train. It approximates SQ-Transformer's unpublished 2x data at 2."""
    files: UpstreamFiles | None = None
    """The two upstream files of a split that has no rule, other than `simple`."""

    def resolved(self, around: Surroundings | None = None) -> Self:
        known = (*SCAN_RULE_SPLITS, "simple")
        if self.files is None and self.split not in known:
            raise Mistake(
                f"'{self.split}' is not a built-in split. {suggest(self.split, known)} "
                "Any other upstream split needs 'files'.",
                "split",
            )
        if self.files is not None and self.split in known:
            raise Mistake(f"'{self.split}' is built in. Remove 'files', or name another split.", "files")
        return super().resolved()

    @property
    def has_familiar(self) -> bool:
        return self.familiar_share > 0

    def remote_files(self) -> dict[str, RemoteFile]:
        if self.split in SCAN_RULE_SPLITS:
            return {}
        files = {part: (file.path, file.sha256) for part, file in self.files} if self.files else _SCAN_SIMPLE
        return {
            part: RemoteFile(f"{_SCAN}/{path}", f"scan/{path.rpartition('/')[2]}", sha256)
            for part, (path, sha256) in files.items()
        }

    def size(self) -> Size:
        return Size(tokens=22, answer_tokens=15, vocabulary=21, train=15_000, scored=6000)


class Cogs(DataSettings):
    """COGS: English sentences and their logical forms. test.tsv is familiar and gen.tsv held out."""

    # Many held-out rows are longer than any in train, where learned positions would be untrained.
    model_defaults: ClassVar[dict[str, Any]] = {"positions": "rotary"}

    kind: Literal["cogs"]

    def remote_files(self) -> dict[str, RemoteFile]:
        return {
            part: RemoteFile(f"{_COGS}/{name}", f"cogs/{name}", sha256) for part, (name, sha256) in _COGS_FILES.items()
        }

    def size(self) -> Size:
        return Size(tokens=52, answer_tokens=44, vocabulary=873, train=24_155, scored=24_000)
