"""A corpus of any size as one stream of tokens, which can be taken up where an earlier process left it."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout.errors import HeldoutError, optional, suggest
from heldout.settings.text_file import encoding_of, json_rows, lines_of, pointer_in, require_no_pointer, start_of
from heldout.tasks.tokenizer import Tokenizer

_PIECE = 1 << 16  # characters
_LONGEST_ROW = 1 << 26
_ARRAY_BYTES = 500_000_000  # a JSON array is read whole
_ROWS = (".parquet", ".jsonl", ".json", ".ndjson")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Containers of token ids, by their first bytes. The number is llm.c's 20240520.
_CONTAINERS = {b"\x93NUMPY": "a NumPy file", b"PK\x03\x04": "an archive", b"\x88\xd8\x34\x01": "a file of llm.c"}
PASSAGE = 32  # tokens; shorter ones recur by chance in any text
_BLOCK = 1 << 15
_BITS = 24
_ODD = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F)
_CHARACTERS_AT_ONCE = 1 << 20
_SAMPLED_PIECES = 2000

Tokens = NDArray[np.unsignedinteger]
Read = Callable[[Path, int], Iterator[tuple[int, Tokens]]]  # a file from a piece on: tokens, after their first piece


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
    if encoding_of(start) != "utf-16" and 100 * len(_CONTROL.findall(start)) > len(start):
        return (
            f"{path}: is a binary file, not text. If it holds token ids, as nanoGPT writes them, add `ids: uint16` "
            "and their `vocabulary`. If it is compressed, unpack it."
        )
    return pointer_in(path, start)


def ids_of(path: Path, kind: str, vocabulary: int) -> Iterator[Tokens]:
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


class Position(NamedTuple):
    """So many tokens after the start of a piece of a file."""

    file: int = 0
    piece: int = 0
    tokens: int = 0


def tokenised(path: Path, first: int, field: str, tokenizer: Tokenizer, kind: str) -> Iterator[tuple[int, Tokens]]:
    """Each piece is tokenised by itself, so it makes no difference where a process begins."""

    def encoded(pieces: list[tuple[str, bool]]) -> Tokens:
        each = zip(tokenizer.encode([text for text, _ in pieces]), pieces, strict=True)
        return np.concatenate([np.array([*ids, tokenizer.end] if ends else ids, kind) for ids, (_, ends) in each])

    waiting, size = [], 0
    for piece in islice(pieces_of(path, field), first, None):
        waiting.append(piece)
        if (size := size + 1 + len(piece[0])) >= _CHARACTERS_AT_ONCE:
            yield first, encoded(waiting)
            first, waiting, size = first + len(waiting), [], 0
    if waiting:
        yield first, encoded(waiting)


def rough_tokens(path: Path, field: str, tokenizer: Tokenizer) -> float:
    """Judged by the start of the file."""
    texts, size = [], 0
    for text, _ in pieces_of(path, field):
        texts.append(text)
        if (size := size + len(text)) >= 4 * _CHARACTERS_AT_ONCE or len(texts) == _SAMPLED_PIECES:
            return sum(map(len, tokenizer.encode(texts))) / len(texts) * rough_pieces(path)
    return sum(map(len, tokenizer.encode(texts)))


class Stream:
    def __init__(self, files: Sequence[Callable[[], Path]], read: Read) -> None:
        """A file is asked for only once it is reached."""
        self.files, self.read = files, read
        self.go_to(Position(), has_ended=False)

    def go_to(self, position: Sequence[int], has_ended: bool) -> None:
        self.position, self.has_ended = Position(*position), has_ended
        self.arrays = self._arrays(self.position)
        self.left_over: Tokens = np.zeros(0, np.uint16)  # begins at `position`

    def _arrays(self, start: Position) -> Iterator[tuple[Position, Tokens]]:
        skip = start.tokens
        for number in range(start.file, len(self.files)):
            for piece, tokens in self.read(self.files[number](), start.piece if number == start.file else 0):
                yield Position(number, piece, skipped := min(skip, len(tokens))), tokens[skipped:]
                skip -= skipped

    def take(self, wanted: int) -> Tokens:
        parts: list[Tokens] = []
        while wanted:
            if not len(self.left_over):
                if (found := next(self.arrays, None)) is None:
                    self.has_ended = True
                    break
                self.position, self.left_over = found
            part, self.left_over = self.left_over[:wanted], self.left_over[wanted:]
            self.position = self.position._replace(tokens=self.position.tokens + len(part))
            parts.append(part)
            wanted -= len(part)
        return np.concatenate(parts) if parts else np.zeros(0, np.uint16)


def _hashes(tokens: Tokens) -> NDArray[np.uint64]:
    """Of the passage that starts at each token. Each step joins two halves, and so doubles the length."""
    hashes = tokens.astype(np.uint64)
    for step, factor in enumerate(_ODD):
        hashes = hashes[: -(1 << step)] * np.uint64(factor) + hashes[1 << step :]
    return hashes * np.uint64(_ODD[0])


class Overlap:
    """How much held-out text also occurs in train, found while the tokens stream past."""

    def __init__(self, held_out: Tokens) -> None:
        self.size = len(held_out)
        self.passages, self.places = np.unique(_hashes(held_out), return_inverse=True)
        self.found, self.tail = np.zeros(len(self.passages), bool), held_out[:0]
        self.sieve = np.zeros(1 << _BITS, bool)  # spares most of train a search
        self.sieve[self.passages >> np.uint64(64 - _BITS)] = True

    def add_train(self, tokens: Tokens) -> None:
        for begin in range(0, len(tokens), _BLOCK):
            block = np.concatenate([self.tail, tokens[begin : begin + _BLOCK]])
            self.tail, hashes = block[1 - PASSAGE :], _hashes(block)
            hashes = np.sort(hashes[self.sieve[hashes >> np.uint64(64 - _BITS)]])
            at = np.searchsorted(self.passages, hashes).clip(max=len(self.passages) - 1)
            self.found[at[self.passages[at] == hashes]] = True

    def share(self) -> float:
        """Of held-out tokens, those that lie in a passage which train has too."""
        if not self.found.any():
            return 0.0
        return float(np.count_nonzero(np.convolve(self.found[self.places], np.ones(PASSAGE, np.int8))) / self.size)
