"""Ask a trained model one question."""

from dataclasses import dataclass

from torch import nn

from heldout.errors import HeldoutError, suggest
from heldout.store.layout import Store
from heldout.study.runs import RunSettings
from heldout.study.text import Text
from heldout.tasks.datasets import DataSet
from heldout.tasks.examples import END, SEPARATOR
from heldout.tasks.text import tokenizer_of
from heldout.training.prediction import decode

_CONTINUED_TOKENS = 100


@dataclass(frozen=True)
class Answer:
    tokens: list[str]
    ended: bool
    parts: list[tuple[str, dict[int, float]]]  # for each token read, the parts chosen and their weights


def ask(store: Store, model: nn.Module, run: RunSettings, dataset: DataSet, text: str) -> Answer:
    if isinstance(run.data, Text):
        return _continued(store, model, run, dataset, text)
    vocabulary, words = dataset.vocabulary, text.split()
    if not 0 < len(words) < dataset.longest:
        raise HeldoutError(f"The input has {len(words)} tokens. Give 1 to {dataset.longest - 1}.")
    known = [token for token in vocabulary if token not in (SEPARATOR, END)]
    for word in words:
        if word not in known:
            raise HeldoutError(f"'{word}' is not a token of this test. {suggest(word, known)}")
    prompt = [vocabulary.index(word) for word in (*words, SEPARATOR)]
    answer, firsts = decode(model, run, prompt, vocabulary.index(END), dataset.longest)
    mixes = [
        dict(sorted(zip(parts, weights, strict=True), key=lambda pair: -pair[1]))
        for first in firsts
        if first.parts is not None and first.weights is not None
        for parts, weights in zip(first.parts[0].tolist(), first.weights[0].tolist(), strict=True)
    ]
    tokens = [vocabulary[index] for index in answer]
    parts = list(zip([*words, SEPARATOR, *tokens], mixes, strict=False))
    return Answer([token for token in tokens if token != END], END in tokens, parts)


def _continued(store: Store, model: nn.Module, run: RunSettings, dataset: DataSet, text: str) -> Answer:
    assert isinstance(run.data, Text)
    tokenizer = tokenizer_of(store, run.data)
    prompt = tokenizer.encode([text])[0]
    if not 0 < len(prompt) <= dataset.longest:
        raise HeldoutError(f"The input has {len(prompt)} tokens. Give 1 to {dataset.longest}.")
    longest = min(dataset.longest, len(prompt) + _CONTINUED_TOKENS)
    answer, _ = decode(model, run, prompt, tokenizer.end, longest)
    return Answer([tokenizer.decode(answer)], tokenizer.end in answer, [])
