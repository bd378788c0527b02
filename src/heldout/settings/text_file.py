"""Read text files: one that a person wrote, the rows of a delimited table, and JSON lines."""

import codecs
import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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


def delimited_rows(path: Path, text: str, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line. If `strict`, a stray quote or a cell of several lines is refused."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if strict and any("\n" in cell.strip() for cell in row):
                raise csv.Error("a quoted cell runs over several lines")
            yield reader.line_num, row
    except csv.Error as error:
        problem = "cannot be read" if strict else "cannot be read as CSV"
        raise HeldoutError(f"{path}:{reader.line_num}: {problem}: {error}. Check its quotes.") from None


def json_lines(lines: Iterable[str | bytes], **options: Any) -> Iterator[tuple[int, Any]]:
    """The number and value of each line that is not blank; None for one that is not whole JSON."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, json.loads(line, **options)
            except (ValueError, RecursionError):
                yield number, None


def plain_title(title: str) -> str:
    """A column's title without its case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", title.lower())


def typed_path(given: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
