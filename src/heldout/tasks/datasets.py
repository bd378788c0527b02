"""Make a test's data, store it with its checksums, and read it back."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from heldout.errors import HeldoutError
from heldout.store.files import Record, file_sha256, sha256, write_bytes
from heldout.store.layout import Store
from heldout.study.grid import GridNames, GridSettings
from heldout.study.own_data import Files
from heldout.study.public_data import Scan
from heldout.study.schema import AnyData
from heldout.study.text import Benchmark, Text
from heldout.tasks import cogs, grid, grid_names, own_files, scan, text, zero_shot
from heldout.tasks.downloads import fetch
from heldout.tasks.examples import END, SCORED_SETS, SEPARATOR, Examples, random_stream
from heldout.tasks.hub import local_files

StoredData = Annotated[AnyData | Benchmark, Field(discriminator="kind")]


class DataSet(Record):
    id: str
    settings: StoredData
    checksums: dict[str, str]  # by file name
    file_sizes: dict[str, int]
    full_sizes: dict[str, int]  # examples in each set, before any cap
    vocabulary: list[str] = Field(default_factory=list)  # of all sets, so a token that train lacks has an id
    input_ids: list[int] = Field(default_factory=list)
    target_ids: list[int] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    longest: int = 0  # input, separator and target

    @property
    def vocabulary_size(self) -> int:
        return self.settings.vocabulary if isinstance(self.settings, Text) else len(self.vocabulary)


def fetch_all(store: Store, settings: StoredData, mirror: str | None) -> None:
    """Get whatever must be downloaded."""
    fetch(store, settings, mirror)
    for source, kind in settings.hub_files():
        local_files(store, source, kind, mirror)


def generate(store: Store, settings: AnyData, mirror: str | None) -> dict[str, Examples]:
    if isinstance(settings, Text):
        raise HeldoutError("A text test is a stream of tokens. It has no inputs and targets to write.")
    if isinstance(settings, Files):
        given = {"train": settings.examples, "familiar": settings.familiar, "held_out": settings.held_out}
        return own_files.generate(
            settings, {k: local_files(store, f, "dataset", None)[0] for k, f in given.items() if f}
        )
    if isinstance(settings, GridNames):
        return grid_names.generate(settings)
    if isinstance(settings, GridSettings):
        return grid.generate(settings)
    files = fetch(store, settings, mirror)
    return scan.generate(settings, files) if isinstance(settings, Scan) else cogs.generate(files)


def inspect(store: Store, settings: AnyData) -> list[str]:
    """Read the user's own examples, so that a bad row stops everything before any job. Returns what to tell them."""
    if not isinstance(settings, Files):
        return []
    dataset = stored_dataset(store, settings.id)
    return dataset.notes if dataset else own_files.notes(settings, generate(store, settings, None))


def capped(sets: dict[str, Examples], settings: AnyData) -> dict[str, Examples]:
    random = random_stream(settings.data_seed, 1)
    samples = {name: random.permutation(len(sets[name]))[: settings.max_scored] for name in SCORED_SETS}
    return sets | {name: sets[name].pick(sorted(sample.tolist())) for name, sample in samples.items()}


def stored_dataset(store: Store, data_id: str) -> DataSet | None:
    """The data set, if it is there and whole. Shards may be many gigabytes, so only `verify` hashes them."""
    dataset = DataSet.read(store.dataset(data_id))

    def is_whole(path: Path, dataset: DataSet) -> bool:
        if path.suffix == ".bin":
            return path.exists() and path.stat().st_size == dataset.file_sizes[path.name]
        return file_sha256(path) == dataset.checksums[path.name]

    return (
        dataset
        if dataset and all(is_whole(store.data(data_id) / name, dataset) for name in dataset.checksums)
        else None
    )


def ensure_dataset(store: Store, settings: StoredData, mirror: str | None = None) -> DataSet:
    if dataset := stored_dataset(store, settings.id):
        return dataset
    if isinstance(settings, Text):
        names, examples = text.write_shards(store, settings, mirror)
        facts: dict[str, Any] = {"full_sizes": examples, "longest": settings.context}
    elif isinstance(settings, Benchmark):
        names, facts = _write_questions(store, settings, mirror)
    else:
        names, facts = _write_examples(store, settings, mirror)
    folder = store.data(settings.id)
    dataset = DataSet(
        id=settings.id,
        settings=settings,
        checksums={name: str(file_sha256(folder / name)) for name in names},
        file_sizes={name: (folder / name).stat().st_size for name in names},
        **facts,
    )
    dataset.write(store.dataset(settings.id))
    return dataset


def _write_examples(store: Store, settings: AnyData, mirror: str | None) -> tuple[list[str], dict[str, Any]]:
    full = generate(store, settings, mirror)
    inputs, targets, longest = set(), set(), 0
    for examples in full.values():
        for given, target, _ in examples.rows():
            inputs.update(given.split(" "))
            targets.update(target.split(" "))
            longest = max(longest, given.count(" ") + target.count(" ") + 3)
    for name, examples in capped(full, settings).items():
        write_bytes(store.data(settings.id) / f"{name}.tsv", examples.encode())
    sizes = {name: len(examples) for name, examples in full.items()}
    vocabulary = [SEPARATOR, END, *sorted(inputs | targets)]
    facts = {
        "full_sizes": sizes,
        "vocabulary": vocabulary,
        "input_ids": [index for index, token in enumerate(vocabulary) if token in inputs],
        "target_ids": [index for index, token in enumerate(vocabulary) if token in targets],
        "longest": longest,
        "notes": own_files.notes(settings, full) if isinstance(settings, Files) else [],
    }
    return [f"{name}.tsv" for name in full], facts


def _write_questions(store: Store, settings: Benchmark, mirror: str | None) -> tuple[list[str], dict[str, Any]]:
    files = local_files(store, settings.file, "dataset", mirror)
    lines = [one.model_dump_json() for file in files for one in zero_shot.read_questions(settings.task, file)]
    write_bytes(store.data(settings.id) / zero_shot.QUESTIONS, "\n".join(lines).encode())
    return [zero_shot.QUESTIONS], {"full_sizes": {"held_out": len(lines)}}


def _read(store: Store, dataset: DataSet, name: str) -> bytes:
    content = (path := store.data(dataset.id) / name).read_bytes()
    if sha256(content) != dataset.checksums[name]:
        raise HeldoutError(f"{path} does not match its checksum. Start the study again to remake it.")
    return content


def read_examples(store: Store, dataset: DataSet, name: str) -> Examples:
    return Examples.decode(_read(store, dataset, f"{name}.tsv"))


def read_questions(store: Store, dataset: DataSet) -> list[zero_shot.Question]:
    return [
        zero_shot.Question.model_validate_json(line) for line in _read(store, dataset, zero_shot.QUESTIONS).split(b"\n")
    ]
