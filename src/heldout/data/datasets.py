"""Make a test's data, store it with its checksums, and read it back."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from heldout.data.downloads import fetch
from heldout.data.hub import local_files
from heldout.errors import HeldoutError
from heldout.settings.kinds import AnyKind
from heldout.settings.named_files import Source
from heldout.store.files import Record, file_sha256, sha256, write_bytes
from heldout.store.layout import Store
from heldout.tasks.base import AnyData, Contents, DataSettings, Task
from heldout.tasks.examples import Examples

StoredData = AnyKind[DataSettings]


class DataSet(Record, Contents):
    id: str
    checksums: dict[str, str]  # by file name
    file_sizes: dict[str, int]


@dataclass(frozen=True)
class StoreSupply:
    store: Store
    settings: DataSettings
    mirror: str | None

    def public(self) -> dict[str, Path]:
        return fetch(self.store, self.settings, self.mirror)

    def files(self, source: Source, kind: str = "dataset") -> list[Path]:
        return local_files(self.store, source, kind, self.mirror)


def fetch_all(store: Store, settings: StoredData, mirror: str | None) -> None:
    """Get whatever must be downloaded."""
    fetch(store, settings, mirror)
    for source, kind in settings.hub_files():
        local_files(store, source, kind, mirror)


def generate(store: Store, settings: Task, mirror: str | None) -> dict[str, Examples]:
    return settings.sets(StoreSupply(store, settings, mirror))


def inspect(store: Store, settings: AnyData) -> list[str]:
    """Read the user's own examples, so that a bad row stops everything before any job. Returns what to tell them."""
    if not settings.is_read_first:
        return []
    dataset = stored_dataset(store, settings.id)
    return dataset.notes if dataset else settings.look(StoreSupply(store, settings, None))


def stored_dataset(store: Store, data_id: str) -> DataSet | None:
    """The data set, if it is there and whole. Shards may be many gigabytes, so only `verify` hashes them."""
    if not (dataset := DataSet.read(store.dataset(data_id))):
        return None

    def is_whole(path: Path) -> bool:
        if path.suffix == ".bin":
            return path.exists() and path.stat().st_size == dataset.file_sizes[path.name]
        return file_sha256(path) == dataset.checksums[path.name]

    return dataset if all(is_whole(store.data(data_id) / name) for name in dataset.checksums) else None


def ensure_dataset(store: Store, settings: StoredData, mirror: str | None = None) -> DataSet:
    if dataset := stored_dataset(store, settings.id):
        return dataset
    checksums, sizes = {}, {}

    def save(name: str, content: bytes) -> Path:
        write_bytes(path := store.data(settings.id) / name, content)
        checksums[name], sizes[name] = sha256(content), len(content)
        return path

    contents = settings.write(StoreSupply(store, settings, mirror), save)
    dataset = DataSet(id=settings.id, checksums=checksums, file_sizes=sizes, **dict(contents))
    dataset.write(store.dataset(settings.id))
    return dataset


def _read(store: Store, dataset: DataSet, name: str) -> bytes:
    content = (path := store.data(dataset.id) / name).read_bytes()
    if sha256(content) != dataset.checksums[name]:
        raise HeldoutError(f"{path} does not match its checksum. Start the study again to remake it.")
    return content


def read_examples(store: Store, dataset: DataSet, name: str) -> Examples:
    return Examples.decode(_read(store, dataset, f"{name}.tsv"))


def read_answers(store: Store, dataset: DataSet) -> Any:
    return dataset.settings.answers(partial(_read, store, dataset))


def require_dataset(store: Store, data_id: str) -> DataSet:
    if dataset := stored_dataset(store, data_id):
        return dataset
    raise HeldoutError(f"{store.data(data_id)} is missing or damaged. Start the study again to remake it.")
