"""Settings of the text test, and of the zero-shot benchmarks that its models can be scored on."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from heldout.study.data import DataSettings, Size, with_train_files
from heldout.study.settings import Mistake, Whole
from heldout.study.sources import AnySource, Source, Sources, Surroundings

BYTE_VOCABULARY = 257  # the bytes, and one token between documents

Tokens = Annotated[int, Field(ge=1, le=10**15), Whole]
Task = Annotated[
    Literal["hellaswag", "lambada_openai", "arc_easy", "commonsense_qa", "commonsense_qa_cloze"],
    BeforeValidator(lambda name: "lambada_openai" if name == "lambada" else name),
]
TASK_METRICS = {
    "hellaswag": ("acc", "acc_norm"),
    "lambada_openai": ("acc", "perplexity"),
    "arc_easy": ("acc", "acc_norm"),
    "commonsense_qa": ("acc",),
    "commonsense_qa_cloze": ("acc", "acc_norm"),
}
# Rows in each whole benchmark, and tokens read for a row, for estimates.
_TASK_SIZES = {"hellaswag": (10_042, 170), "lambada_openai": (5153, 80), "arc_easy": (2376, 50)}


class Text(DataSettings):
    """Language modelling. Its scores are next-token accuracy, with held-out `perplexity` and `loss` beside them."""

    kind: Literal["text"]
    corpus: Sources
    """Text, JSONL or parquet files to train on. The key `train` may name them too."""
    held_out: Sources | None = None
    """Files to score on; by default the start of the corpus, which is then not trained on."""
    held_out_tokens: Tokens = 1_000_000
    """The most tokens to hold out."""
    max_tokens: Tokens | None = None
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


class Benchmark(DataSettings):
    """The questions of one zero-shot task."""

    kind: Literal["zero_shot"]
    task: Task
    file: Source

    def hub_files(self) -> list[tuple[Source, str]]:
        return [(self.file, "dataset")] if self.file.hub else []

    def size(self) -> Size:
        rows, tokens = _TASK_SIZES.get(self.task, (1221, 50))
        return Size(tokens, tokens / 2, 0, 0, rows)
