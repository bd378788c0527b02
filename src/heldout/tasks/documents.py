"""Stream rows and text out of files of any size."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heldout.errors import HeldoutError, suggest
from heldout.settings.text_file import (
    POINTER,
    POINTER_START,
    encoding_of,
    json_rows,
    lines_of,
    require_no_pointer,
    start_of,
)
from heldout.tasks.extras import optional

_PIECE = 1 << 16  # characters
_LONGEST_ROW = 1 << 26
_ARRAY_BYTES = 500_000_000  # a JSON array is read whole
_ROWS = (".parquet", ".jsonl", ".json", ".ndjson")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Containers of token ids, by their first bytes. The number is llm.c's 20240520.
_CONTAINERS = {b"\x93NUMPY": "a NumPy file", b"PK\x03\x04": "an archive", b"\x88\xd8\x34\x01": "a file of llm.c"}


def rows_of(path: Path, columns: list[str] | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of a parquet or JSON file, each with its number."""
    require_no_pointer(path)
    if path.suffix.lower() == ".parquet":
        yield from enumerate(_parquet_rows(path, columns), 1)
        return
    for number, row in json_rows(path, lines_of(path, _LONGEST_ROW), _ARRAY_BYTES):
        if not isinstance(row, dict):
            raise HeldoutError(f"{path}:{number}: is not one whole JSON object. Give one a line, or an array of them.")
        yield number, row


def _parquet_rows(path: Path, columns: list[str] | None) -> Iterator[dict[str, Any]]:
    try:
        with optional("pyarrow.parquet").ParquetFile(path) as file:
            known = columns if columns and set(columns) <= set(file.schema_arrow.names) else None
            for batch in file.iter_batches(batch_size=256, columns=known):
                yield from batch.to_pylist()
    except ValueError as error:
        raise HeldoutError(f"{path}: cannot be read as parquet: {error}") from None


def pieces_of(path: Path, field: str) -> Iterator[tuple[str, bool]]:
    """Text in pieces, each with whether a document ends there. A plain text file is one document."""
    if path.suffix.lower() in _ROWS:
        for number, row in rows_of(path, [field]):
            if not isinstance(text := row.get(field), str):
                raise HeldoutError(f"{path}:{number}: has no text under '{field}'. Set field. {suggest(field, row)}")
            yield text, True
        return
    gathered, size = [], 0
    for line in lines_of(path, _PIECE):
        gathered.append(line)
        if (size := size + len(line)) >= _PIECE:
            yield "".join(gathered), False
            gathered, size = [], 0
    yield "".join(gathered), True


def rough_pieces(path: Path) -> float:
    """About how many pieces a large file has, without reading it."""
    if path.suffix.lower() == ".parquet":
        return float(optional("pyarrow.parquet").read_metadata(path).num_rows)
    if path.suffix.lower() not in _ROWS:
        return path.stat().st_size / _PIECE
    with path.open("rb") as file:
        start = file.read(1 << 22)
    return path.stat().st_size * start.count(b"\n{") / max(1, len(start))  # an array counts as none


def not_text(path: Path) -> str | None:
    """The cause, if a file that would be read as plain text is something else."""
    start = start_of(path)
    if path.suffix.lower() in _ROWS:
        return None
    if start.startswith(POINTER_START.encode()):
        return f"{path}: {POINTER}"
    if encoding_of(start) != "utf-16" and 100 * len(_CONTROL.findall(start)) > len(start):
        return (
            f"{path}: is a binary file, not text. If it holds token ids, as nanoGPT writes them, add `ids: uint16` "
            "and their `vocabulary`. If it is compressed, unpack it."
        )
    return None


def ids_of(path: Path, kind: str, vocabulary: int) -> Iterator[NDArray[np.unsignedinteger]]:
    """A file of nothing but token ids, in pieces."""
    require_no_pointer(path)
    start, layout = start_of(path), np.dtype(kind).newbyteorder("<")
    if container := next((name for mark, name in _CONTAINERS.items() if start.startswith(mark)), None):
        raise HeldoutError(f"{path}: is {container}, with more in it than ids. Save the ids alone with numpy's tofile.")
    if (size := path.stat().st_size) % layout.itemsize:
        raise HeldoutError(f"{path}: its {size:,} bytes are no whole number of {kind} ids. Check `ids`.")
    if len(first := np.frombuffer(start, layout)) > 16 and first.any() and not first[1::2].any():
        raise HeldoutError(f"{path}: as {kind}, every second id is 0. Set `ids` to a wider type.")
    with path.open("rb") as file:
        while len(ids := np.frombuffer(file.read(1 << 22), layout)):
            if ids.max() >= vocabulary:
                raise HeldoutError(
                    f"{path}: as {kind} it holds the id {ids.max()}, but the vocabulary is {vocabulary}. "
                    "Set `vocabulary` to the size of the tokenizer that wrote it (GPT-2's is 50257), or check `ids`."
                )
            yield ids
