"""A hash of source code, which shows when results were made by different code."""

from functools import cache
from importlib import import_module
from pathlib import Path

from heldout.settings.kinds import Kind
from heldout.store.files import sha256


@cache
def source_hash(
    packages: tuple[str, ...] = ("usercode", "specs", "models", "batches", "scoring", "training", "worker"),
) -> str:
    """By default of all that decides a run's result, besides its data. Call it before the files can be edited."""
    files: list[Path] = []
    for name in packages:
        if not (found := list((Path(__file__).parents[1] / name).rglob("*.py"))):
            raise ModuleNotFoundError(f"heldout has no package '{name}' to hash")
        files += found
    return sha256(b"".join(path.read_bytes() for path in sorted(files)))[:12]


@cache
def outside_hash(kind: type[Kind]) -> str:
    """Of a kind from another package: the module of its class, and the one that builds it."""
    modules = dict.fromkeys([kind.__module__, kind.built_by or kind.__module__])
    return sha256(b"".join(Path(str(import_module(name).__file__)).read_bytes() for name in modules))[:6]
