"""Language modelling. A corpus is tokenised once, in constant memory, into shards that training maps into memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from heldout.errors import HeldoutError
from heldout.settings.base import Mistake, Whole
from heldout.settings.named_files import AnySource, Source, Sources, Surroundings
from heldout.tasks.base import Contents, Prompt, Save, Size, Supply, Task, with_train_files
from heldout.tasks.checking import SetScores
from heldout.tasks.documents import pieces_of
from heldout.tasks.examples import SCORED_SETS, Examples
from heldout.tasks.tokenizer import BYTE_VOCABULARY, TOKENIZER, Tokenizer

TEXT_METRICS = ("perplexity", "loss")
_CONTINUED_TOKENS = 100
SHARD_TOKENS = 1 << 24
_CHARACTERS_AT_ONCE = 1 << 20

Tokens = NDArray[np.unsignedinteger]


TokenCount = Annotated[int, Field(ge=1, le=10**15), Whole]


class Text(Task):
    """Language modelling. Its scores are next-token accuracy, with held-out `perplexity` and `loss` beside them."""

    scores: ClassVar[dict[str, bool]] = Task.scores | dict.fromkeys(TEXT_METRICS, True)
    main_score = "perplexity"
    batched_by = "heldout.batches.windows"
    learned_above = 0.05  # most tokens cannot be foretold
    keeps_answers = False

    kind: Literal["text"]
    corpus: Sources
    """Text, JSONL or parquet files to train on. The key `train` may name them too."""
    held_out: Sources | None = None
    """Files to score on; by default the start of the corpus, which is then not trained on."""
    held_out_tokens: TokenCount = 1_000_000
    """The most tokens to hold out."""
    max_tokens: TokenCount | None = None
    """Read no more of the corpus than this."""
    field: str = "text"
    """The JSONL key or parquet column."""
    context: Annotated[int, Field(ge=2, le=2**20), Whole] = 256
    """Tokens in an example."""
    tokenizer: AnySource | None = None
    """A `tokenizers` JSON file; by default each byte is a token."""
    vocabulary: Annotated[int, Field(ge=2, le=2**22), Whole] = BYTE_VOCABULARY
    """The tokenizer's size. It is stated here so that a study can be planned before anything is fetched."""
    end_token: str = "<|endoftext|>"
    """The tokenizer's token to put between documents."""

    @model_validator(mode="before")
    @classmethod
    def _train_files(cls, given: Any) -> Any:
        return with_train_files(given, "corpus")

    def resolved(self, around: Surroundings | None = None) -> Self:
        assert around
        if self.tokenizer and "vocabulary" not in self.model_fields_set:
            raise Mistake("needs 'vocabulary' beside it: the number of tokens that it has.", "tokenizer")
        files = {
            "corpus": around.files(self.corpus, "corpus"),
            "held_out": self.held_out and around.files(self.held_out, "held_out"),
            "tokenizer": self.tokenizer and around.file(self.tokenizer, "tokenizer"),
        }
        text = super().resolved().model_copy(update=files)
        if {file.sha256 or file for file in text.corpus} & {file.sha256 or file for file in text.held_out or ()}:
            raise Mistake("is also in the corpus, so it would not be held out. Name other files.", "held_out")
        return text

    def hub_files(self) -> list[tuple[Source, str]]:
        named = [(file, "dataset") for file in (*self.corpus, *(self.held_out or ()))]
        return [(file, kind) for file, kind in (*named, (self.tokenizer, "model")) if file and file.hub]

    def size(self) -> Size:
        train, scored = (self.max_tokens or 0) // self.context, 2 * self.held_out_tokens // self.context
        return Size(self.context, self.context, self.vocabulary, train, scored)

    @property
    def window(self) -> int:
        return self.context

    @property
    def token_type(self) -> str:
        return "<u2" if self.vocabulary <= 1 << 16 else "<u4"

    def tokenizer_in(self, folder: Path) -> Tokenizer:
        """From the copy that is kept with the shards."""
        return Tokenizer(folder / TOKENIZER if self.tokenizer else None, self.end_token)

    def sets(self, supply: Supply) -> dict[str, Examples]:
        raise HeldoutError("A text test is a stream of tokens. It has no inputs and targets to write.")

    def write(self, supply: Supply, save: Save) -> Contents:
        return Contents(settings=self, full_sizes=_write_shards(self, supply, save), longest=self.context)

    def answers(self, read: Callable[[str], bytes]) -> None:
        """Losses need no shards to be added up."""

    def checked(self, dataset: Contents, answers: Any, given: dict[str, Any]) -> dict[str, Any]:
        (familiar, _), (held_out, loss) = (check_text(dataset, name, given[name]) for name in SCORED_SETS)
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        return {"familiar": familiar, "held_out": held_out, "metrics": metrics}

    def prompt(self, dataset: Contents, folder: Path, text: str) -> Prompt:
        tokenizer = self.tokenizer_in(folder)
        if not 0 < len(tokens := tokenizer.encode([text])[0]) <= self.context:
            raise HeldoutError(f"The input has {len(tokens)} tokens. Give 1 to {self.context}.")
        longest = min(self.context, len(tokens) + _CONTINUED_TOKENS)
        return Prompt(tokens, tokenizer.end, longest, lambda ids: [tokenizer.decode(ids)])

    def chance(self, score: str, answers: Callable[[], Any]) -> float:
        return {"perplexity": self.vocabulary, "loss": math.log(self.vocabulary)}.get(score, 1 / self.vocabulary)


def check_text(dataset: Contents, name: str, windows: Sequence[Sequence[float]]) -> tuple[SetScores, float]:
    """Next-token accuracy and the mean loss, from each window's summed loss and count of top choices."""
    tokens = len(windows) * dataset.longest
    scores = SetScores(
        right=int(sum(tops for _, tops in windows)),
        total=tokens,
        full_size=dataset.full_sizes[name] * dataset.longest,
        categories={},
        groups={},
        first_wrong_step={},
        mistakes=[],
    )
    return scores, math.fsum(loss for loss, _ in windows) / tokens


def _write_shards(settings: Text, supply: Supply, save: Save) -> dict[str, int]:
    """Returns the examples in each set."""
    copy = save(TOKENIZER, supply.files(settings.tokenizer, "model")[0].read_bytes()) if settings.tokenizer else None
    tokenizer = Tokenizer(copy, settings.end_token)
    if tokenizer.size > settings.vocabulary:
        raise HeldoutError(f"The tokenizer has {tokenizer.size} tokens. Set the test's vocabulary to that.")

    def stream(sources: Iterable[Source]) -> "_Stream":
        return _Stream(_tokenised([file for source in sources for file in supply.files(source)], settings, tokenizer))

    corpus, examples = stream(settings.corpus), {}
    held_out = stream(settings.held_out) if settings.held_out else corpus
    limits = {"held_out": settings.held_out_tokens, "train": settings.max_tokens}
    for name, source in (("held_out", held_out), ("train", corpus)):
        examples[name] = 0
        for number, shard in enumerate(source.shards(limits[name] or 10**18, settings.context)):
            save(f"{name}-{number:05}.bin", shard.tobytes())
            examples[name] += (len(shard) - 1) // settings.context
        if not examples[name]:
            raise HeldoutError(
                f"The text test has too little {name.replace('_', '-')} text for one example of {settings.context} "
                "tokens. Lower context or held_out_tokens, or give more text."
            )
    return examples | {"familiar": min(examples.values())}


def _tokenised(files: list[Path], settings: Text, tokenizer: Tokenizer) -> Iterator[Tokens]:
    def encoded(pieces: list[tuple[str, bool]]) -> Iterator[Tokens]:
        for tokens, (_, ends) in zip(tokenizer.encode([text for text, _ in pieces]), pieces, strict=True):
            yield np.array(tokens + [tokenizer.end] * ends, settings.token_type)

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
