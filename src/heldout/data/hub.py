"""Files of a Hugging Face repository, fetched once on the login node or taken from a mirror."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from heldout.errors import HeldoutError
from heldout.settings.base import digest
from heldout.settings.named_files import Source, content_hash
from heldout.settings.text_file import typed_path
from heldout.store.files import Record
from heldout.store.layout import Store
from heldout.tasks.extras import optional


class Listing(Record):
    """Written once all the files that a pattern matches have arrived."""

    names: list[str]


def local_files(store: Store, source: Source, kind: str, mirror: str | None) -> list[Path]:
    """`kind` is the hub's: dataset or model."""
    if source.hub is None:
        path = Path(source.path)
        if not path.is_file() or content_hash(path) != source.sha256:
            raise HeldoutError(f"{path} has changed or gone since the study was read. Start the study again.")
        return [path]
    folder = store.downloads / "hub" / source.hub / str(source.revision)
    if files := _downloaded(folder, source):
        return files
    if mirror and not mirror.startswith(("http://", "https://")):
        copy = typed_path(mirror) / "hub" / source.hub
        if files := _downloaded(copy / folder.name, source):  # the mirror is a results folder's downloads
            return files
        if names := _matching(_names_in_copy(copy), source.path):
            return [copy / name for name in names]
        raise _unavailable(source, kind, f"it is not in {mirror}")
    names = _download(source, kind, folder, mirror)
    Listing(names=names).write(_listing_file(folder, source))
    return [folder / name for name in names]


def _listing_file(folder: Path, source: Source) -> Path:
    return folder / f"listing-{digest(source.path)[:12]}.json"


def _downloaded(folder: Path, source: Source) -> list[Path]:
    listing = Listing.read(_listing_file(folder, source))
    files = [folder / name for name in listing.names] if listing else []
    return files if all(map(Path.exists, files)) else []


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """By the rule of `hf download --include`, in which * also matches /. The order decides the data, too."""
    return sorted(
        name for name in names if (fnmatchcase(name, pattern) if "*" in pattern else name == Path(pattern).as_posix())
    )


def _names_in_copy(copy: Path) -> Iterator[str]:
    """As the hub would list them: without the records of the tool that made the copy, or other downloads inside it."""
    for parent, folders, names in os.walk(copy, followlinks=True):
        folders[:] = (
            name
            for name in folders
            if name not in (".cache", ".git") and not Path(parent, name, ".cache/huggingface").exists()
        )
        yield from (Path(parent, name).relative_to(copy).as_posix() for name in names)


def _download(source: Source, kind: str, folder: Path, endpoint: str | None) -> list[str]:
    # The user's token is for the hub alone. False sends none, and None sends the stored one.
    hub = optional("huggingface_hub").HfApi(endpoint=endpoint, token=False if endpoint else None)
    where = {"repo_type": kind, "revision": source.revision}
    try:
        names = [source.path]
        if "*" in source.path:
            names = _matching(hub.list_repo_files(source.hub, **where), source.path)
        for name in names:
            hub.hf_hub_download(source.hub, name, local_dir=folder, **where)
    except Exception as error:  # the hub's client raises those of several libraries
        raise _unavailable(source, kind, f"the download failed ({type(error).__name__})") from None
    if not names:
        raise _unavailable(source, kind, "no file there matches")
    return names


def _unavailable(source: Source, kind: str, why: str) -> HeldoutError:
    return HeldoutError(
        f"{source.path} of {source.hub} is needed, but {why}. On any machine, run this, then pass mirror=DIR:\n"
        f"  hf download {source.hub} --repo-type {kind} --revision {source.revision} --include '{source.path}' "
        f"--local-dir DIR/hub/{source.hub}"
    )


def download_model(name: str) -> Path:
    """Into the hub's own cache."""
    hub = optional("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "*.safetensors"]))
    except Exception as error:
        raise HeldoutError(
            f"'{name}' is no run or folder, and the hub did not give it ({type(error).__name__})."
        ) from None
