"""Read text files: their text, their lines, and the rows of JSON."""

import io
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from heldout.errors import HeldoutError

_GAP = re.compile(r"\s*(,?)\s*")


def encoding_of(raw: bytes) -> str:
    """What a byte-order mark declares, or else UTF-8. Given three bytes, the library looks for nothing else."""
    return json.detect_encoding(raw[:3].ljust(3))


@contextmanager
def _decoded(path: Path, file: IO[bytes]) -> Iterator[io.TextIOWrapper]:
    encoding = encoding_of(file.read(3))
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            left, line = file.tell() - len(error.object) + error.start, 1
            file.seek(0)
            while part := file.read(min(left, 1 << 20)):
                left, line = left - len(part), line + part.count(b"\n")
            raise HeldoutError(
                f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8, and unpack it if it is compressed."
            ) from None


def read_text(path: Path, max_bytes: int) -> str:
    """The text with LF line ends and composed accents, from UTF-8 or from UTF-16 with its mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise HeldoutError(f"{path}: cannot be read: {error.strerror}.") from None
    require_within(path, len(raw), max_bytes)
    if cause := pointer_in(path, raw):
        raise HeldoutError(cause)
    with _decoded(path, io.BytesIO(raw)) as text:
        return unicodedata.normalize("NFC", text.read())


def lines_of(path: Path, longest: int = -1) -> Iterator[str]:
    """With LF ends. A line that is longer than `longest` comes in several parts."""
    with path.open("rb") as file, _decoded(path, file) as text:
        while line := text.readline(longest):
            yield line


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def pointer_in(path: Path, start: bytes) -> str | None:
    cause = f"{path}: is a Git LFS pointer, not the file itself. Fetch the file with `git lfs pull`."
    return cause if start.startswith(b"version https://git-lfs.github.com/spec/") else None


def require_no_pointer(path: Path) -> None:
    if cause := pointer_in(path, start_of(path)):
        raise HeldoutError(cause)


def require_within(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HeldoutError(f"{path}: is larger than the limit of {max_bytes:,} bytes.")


def json_lines(lines: Iterable[str | bytes], **options: Any) -> Iterator[tuple[int, Any]]:
    """The number and value of each line that is not blank; None for one that is not whole JSON."""
    decoder = json.JSONDecoder(**options)
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, decoder.decode(line) if isinstance(line, str) else json.loads(line, **options)
            except (ValueError, RecursionError):
                yield number, None


def json_rows(path: Path, lines: Iterable[str], max_bytes: int, **options: Any) -> Iterator[tuple[int, Any]]:
    """The values of JSON lines or the items of one array, each with its line. An array may take `max_bytes`."""
    rest, opening = iter(lines), []
    for line in rest:
        opening.append(line)
        if line.strip():
            break
    if not re.match(r"\s*\[\s*($|[][{])", "".join(opening)):
        yield from json_lines(chain(opening, rest), **options)
        return
    require_within(path, path.stat().st_size, max_bytes)
    text, decoder = "".join(chain(opening, rest)), json.JSONDecoder(**options)
    end, counted, number, is_first = text.index("[") + 1, 0, 1, True
    try:
        while (gap := _GAP.match(text, end)) and not text.startswith("]", gap.end()):
            if bool(gap[1]) == is_first:
                raise json.JSONDecodeError("Expecting one comma between items, and ] after them", text, gap.end())
            number, counted, is_first = number + text.count("\n", counted, gap.end()), gap.end(), False
            value, end = decoder.raw_decode(text, counted)
            yield number, value
        if gap and text[gap.end() + 1 :].strip():
            raise json.JSONDecodeError("More follows the array", text, gap.end())
    except json.JSONDecodeError as error:
        raise HeldoutError(f"{path}:{error.lineno}: is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise HeldoutError(f"{path}:{number}: holds a value that is too long or too deeply nested.") from None


def typed_path(given: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
