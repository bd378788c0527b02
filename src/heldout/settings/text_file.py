"""Read a small text file that a person wrote."""

import codecs
import os
import re
import unicodedata
from pathlib import Path

from heldout.errors import HeldoutError


def read_text(path: Path, max_bytes: int) -> str:
    """The text with LF line ends and composed accents, from UTF-8 or from UTF-16 with its mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise HeldoutError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise HeldoutError(f"{path}: is larger than the limit of {max_bytes:,} bytes.")
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise HeldoutError(f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def encoding_of(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if raw.startswith(codecs.BOM_UTF8) else "utf-8"


def plain_title(title: str) -> str:
    """A column's title without its case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", title.lower())


def typed_path(given: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
