"""Tokenise a corpus once, in constant memory, into shards that training maps into memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heldout.errors import HeldoutError
from heldout.store.files import write_bytes
from heldout.store.layout import Store
from heldout.study.sources import Source
from heldout.study.text import Text
from heldout.tasks.documents import pieces_of
from heldout.tasks.hub import local_files
from heldout.tasks.tokenizer import TOKENIZER, Tokenizer

SHARD_TOKENS = 1 << 24
_CHARACTERS_AT_ONCE = 1 << 20

Tokens = NDArray[np.unsignedinteger]


def token_type(settings: Text) -> str:
    return "<u2" if settings.vocabulary <= 1 << 16 else "<u4"


def tokenizer_of(store: Store, settings: Text) -> Tokenizer:
    """From the copy that is kept with the shards."""
    return Tokenizer(store.data(settings.id) / TOKENIZER if settings.tokenizer else None, settings.end_token)


def write_shards(store: Store, settings: Text, mirror: str | None) -> tuple[list[str], dict[str, int]]:
    """Returns the names of the files, and the examples in each set."""
    folder, names = store.data(settings.id), []
    if settings.tokenizer:
        write_bytes(folder / TOKENIZER, local_files(store, settings.tokenizer, "model", mirror)[0].read_bytes())
        names.append(TOKENIZER)
    tokenizer = tokenizer_of(store, settings)
    if tokenizer.size > settings.vocabulary:
        raise HeldoutError(f"The tokenizer has {tokenizer.size} tokens. Set the test's vocabulary to that.")

    def stream(sources: Iterable[Source]) -> _Stream:
        files = [file for source in sources for file in local_files(store, source, "dataset", mirror)]
        return _Stream(_tokenised(files, settings, tokenizer))

    corpus, examples = stream(settings.corpus), {}
    held_out = stream(settings.held_out) if settings.held_out else corpus
    for name, source, most in (
        ("held_out", held_out, settings.held_out_tokens),
        ("train", corpus, settings.max_tokens),
    ):
        examples[name] = 0
        for number, shard in enumerate(source.shards(most or 10**18, settings.context)):
            write_bytes(folder / (file := f"{name}-{number:05}.bin"), shard.tobytes())
            names.append(file)
            examples[name] += (len(shard) - 1) // settings.context
        if not examples[name]:
            raise HeldoutError(
                f"The text test has too little {name.replace('_', '-')} text for one example of {settings.context} "
                "tokens. Lower context or held_out_tokens, or give more text."
            )
    return names, examples | {"familiar": min(examples.values())}


def _tokenised(files: list[Path], settings: Text, tokenizer: Tokenizer) -> Iterator[Tokens]:
    def encoded(pieces: list[tuple[str, bool]]) -> Iterator[Tokens]:
        for tokens, (_, ends) in zip(tokenizer.encode([text for text, _ in pieces]), pieces, strict=True):
            yield np.array(tokens + [tokenizer.end] * ends, token_type(settings))

    waiting, size = [], 0
    for piece in (piece for file in files for piece in pieces_of(file, settings.field)):
        waiting.append(piece)
        if (size := size + 1 + len(piece[0])) >= _CHARACTERS_AT_ONCE:
            yield np.concatenate(list(encoded(waiting)))
            waiting, size = [], 0
    yield from encoded(waiting)


class _Stream:
    def __init__(self, arrays: Iterator[Tokens]) -> None:
        self.arrays, self.left_over = arrays, list[Tokens]()

    def shards(self, most: int, context: int) -> Iterator[Tokens]:
        """Up to `most` tokens. An example is `context` tokens and the one after, so it never crosses a shard."""
        size = max(1, SHARD_TOKENS // context) * context + 1
        while most > context and len(shard := self._take(min(size, most))) > context:
            most -= len(shard)
            yield shard

    def _take(self, count: int) -> Tokens:
        parts, size = self.left_over, sum(map(len, self.left_over))
        while size < count and (array := next(self.arrays, None)) is not None:
            parts.append(array)
            size += len(array)
        joined = np.concatenate(parts) if parts else np.zeros(0, np.uint16)
        self.left_over = [joined[count:].copy()]
        return joined[:count]
