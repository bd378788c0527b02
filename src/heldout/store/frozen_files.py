"""Copies of the files that a command needs, kept by checksum."""

from pathlib import Path

from heldout.errors import HeldoutError
from heldout.store.files import file_sha256, sha256, write_bytes
from heldout.store.layout import Store


def keep(store: Store, folder: Path, files: dict[str, str]) -> None:
    for name, checksum in files.items():
        if file_sha256(store.source(checksum)) != checksum:
            if sha256(content := (folder / name).read_bytes()) != checksum:
                raise HeldoutError(f"{folder / name} has changed since the study was read. Start the study again.")
            write_bytes(store.source(checksum), content)


def restore(store: Store, files: dict[str, str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, checksum in files.items():
        if file_sha256(store.source(checksum)) != checksum:
            raise HeldoutError(f"The frozen copy of {name} is missing or damaged. Start the study again.")
        write_bytes(folder / name, content := store.source(checksum).read_bytes())
        if content.startswith((b"#!", b"\x7fELF")):
            mode = (folder / name).stat().st_mode
            (folder / name).chmod(mode | (mode & 0o444) >> 2)  # whoever the umask lets read it may run it
