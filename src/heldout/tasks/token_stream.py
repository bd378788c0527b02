"""A corpus as one stream of tokens, which can be taken up again where an earlier process left it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout.tasks.documents import pieces_of, rough_pieces
from heldout.tasks.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1 << 20
_SAMPLED_PIECES = 2000

Tokens = NDArray[np.unsignedinteger]
Read = Callable[[Path, int], Iterator[tuple[int, Tokens]]]  # a file from a piece on: tokens, after their first piece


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
    for text, _ in islice(pieces_of(path, field), _SAMPLED_PIECES):
        texts.append(text)
        if (size := size + len(text)) >= 4 * _CHARACTERS_AT_ONCE:
            break
    else:
        if len(texts) < _SAMPLED_PIECES:
            return sum(map(len, tokenizer.encode(texts)))
    return sum(map(len, tokenizer.encode(texts))) / len(texts) * rough_pieces(path)


class Stream:
    def __init__(self, files: Sequence[Callable[[], Path]], read: Read) -> None:
        """A file is asked for only once it is reached."""
        self.files, self.read = files, read
        self.go_to(Position(), has_ended=False)

    def go_to(self, position: Position, has_ended: bool) -> None:
        self.position, self.has_ended = position, has_ended
        self.arrays = self._arrays(position)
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
