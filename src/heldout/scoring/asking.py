"""Ask a trained model one question."""

from dataclasses import dataclass

from torch import nn

from heldout.data.datasets import DataSet
from heldout.scoring.prediction import decode, label
from heldout.store.layout import Store
from heldout.study.runs import RunSettings


@dataclass(frozen=True)
class Answer:
    tokens: list[str]
    ended: bool
    parts: list[tuple[str, dict[int, float]]]  # for each token read, the parts chosen and their weights


def ask(store: Store, model: nn.Module, run: RunSettings, dataset: DataSet, text: str) -> Answer:
    prompt = run.data.prompt(dataset, store.data(dataset.id), text)
    if has_labels := run.data.has_labels:
        answer, firsts = label(model, run, prompt.tokens)
    else:
        answer, firsts = decode(model, run, prompt.tokens, prompt.end, prompt.longest)
    mixes = [
        dict(sorted(zip(parts, weights, strict=True), key=lambda pair: -pair[1]))
        for first in firsts
        if first.parts is not None and first.weights is not None
        for parts, weights in zip(first.parts[0].tolist(), first.weights[0].tolist(), strict=True)
    ]
    read = prompt.spell(prompt.tokens + answer) if dataset.vocabulary else []
    tokens = prompt.spell([token for token in answer if has_labels or token != prompt.end])
    return Answer(tokens, has_labels or prompt.end in answer, list(zip(read, mixes, strict=False)))
