"""Stream rows and text out of files of any size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from heldout.errors import HeldoutError, suggest
from heldout.settings.text_file import encoding_of, json_lines
from heldout.tasks.extras import optional

_PIECE = 1 << 16  # characters
_LONGEST_ROW = 1 << 26


def lines_of(path: Path, longest: int) -> Iterator[str]:
    """With LF ends. A longer line comes in several parts."""
    with path.open("rb") as file:
        encoding = encoding_of(file.read(4))
    try:
        with path.open(encoding=encoding) as text:
            while line := text.readline(longest):
                yield line
    except UnicodeDecodeError:
        raise HeldoutError(f"{path}: is not UTF-8 text. Save it as UTF-8, and unpack it if it is compressed.") from None


def rows_of(path: Path, columns: list[str] | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of a parquet or JSONL file, each with its number."""
    if path.suffix.lower() == ".parquet":
        yield from enumerate(_parquet_rows(path, columns), 1)
        return
    for number, row in json_lines(lines_of(path, _LONGEST_ROW)):
        if not isinstance(row, dict):
            raise HeldoutError(f"{path}:{number}: is not one whole JSON object. JSONL has one on each line.")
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
    if path.suffix.lower() in (".parquet", ".jsonl", ".json", ".ndjson"):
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
