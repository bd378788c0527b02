"""Make a test's examples, store them with their checksums, and read them back."""

from heldout.errors import HeldoutError
from heldout.store.files import Record, file_sha256, sha256, write_bytes
from heldout.store.layout import Store
from heldout.study.grid import GridNames, GridSettings
from heldout.study.public_data import Scan
from heldout.study.schema import AnyData
from heldout.tasks import cogs, grid, grid_names, scan
from heldout.tasks.downloads import fetch
from heldout.tasks.examples import END, SCORED_SETS, SEPARATOR, SETS, Examples, random_stream


class DataSet(Record):
    id: str
    settings: AnyData
    checksums: dict[str, str]
    full_sizes: dict[str, int]  # before any cap
    vocabulary: list[str]  # of all three sets, so a token that train lacks still has an id of its own
    longest: int  # input, separator and target


def generate(store: Store, settings: AnyData, mirror: str | None) -> dict[str, Examples]:
    if isinstance(settings, GridNames):
        return grid_names.generate(settings)
    if isinstance(settings, GridSettings):
        return grid.generate(settings)
    files = fetch(store, settings, mirror)
    return scan.generate(settings, files) if isinstance(settings, Scan) else cogs.generate(files)


def capped(sets: dict[str, Examples], settings: AnyData) -> dict[str, Examples]:
    random = random_stream(settings.data_seed, 1)
    samples = {name: random.permutation(len(sets[name]))[: settings.max_scored] for name in SCORED_SETS}
    return sets | {name: sets[name].pick(sorted(sample.tolist())) for name, sample in samples.items()}


def stored_dataset(store: Store, data_id: str) -> DataSet | None:
    """The data set, if it is there and whole."""
    folder = store.data(data_id)
    dataset = DataSet.read(folder / "dataset.json")
    if dataset and all(file_sha256(folder / f"{name}.tsv") == dataset.checksums[name] for name in SETS):
        return dataset
    return None


def ensure_dataset(store: Store, settings: AnyData, mirror: str | None = None) -> DataSet:
    if dataset := stored_dataset(store, settings.id):
        return dataset
    full = generate(store, settings, mirror)
    tokens, longest = set(), 0
    for examples in full.values():
        for given, target, _ in examples.rows():
            words = f"{given} {target}".split(" ")
            tokens.update(words)
            longest = max(longest, len(words) + 1)
    checksums = {}
    for name, examples in capped(full, settings).items():
        content = examples.encode()
        write_bytes(store.data(settings.id) / f"{name}.tsv", content)
        checksums[name] = sha256(content)
    dataset = DataSet(
        id=settings.id,
        settings=settings,
        checksums=checksums,
        full_sizes={name: len(examples) for name, examples in full.items()},
        vocabulary=[SEPARATOR, END, *sorted(tokens)],
        longest=longest,
    )
    dataset.write(store.data(settings.id) / "dataset.json")
    return dataset


def read_examples(store: Store, dataset: DataSet, name: str) -> Examples:
    path = store.data(dataset.id) / f"{name}.tsv"
    content = path.read_bytes()
    if sha256(content) != dataset.checksums[name]:
        raise HeldoutError(f"{path} does not match its checksum. Start the study again to remake it.")
    return Examples.decode(content)
