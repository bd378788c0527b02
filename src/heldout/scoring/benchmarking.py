"""`heldout zero-shot`: score a run, or a Llama-format checkpoint, on one benchmark file."""

from pathlib import Path
from typing import Any

import torch

from heldout.errors import HeldoutError
from heldout.models.building import load_run
from heldout.models.llama import load_llama
from heldout.models.transformer import Transformer, parameter_count
from heldout.models.weights import seeded_everywhere
from heldout.scoring.likelihood import likelihoods
from heldout.scoring.prediction import Diverged
from heldout.specs.at import At
from heldout.store.layout import Store
from heldout.store.results import Result
from heldout.tasks import zero_shot
from heldout.tasks.text import Text
from heldout.tasks.tokenizer import TOKENIZER, Tokenizer


def from_checkpoint(folder: Path) -> tuple[Transformer, Tokenizer]:
    return load_llama(folder), Tokenizer(folder / TOKENIZER, with_specials=True)


def from_run(store: Store, result: Result, at: At, mirror: str | None) -> tuple[Transformer, Tokenizer]:
    if result.outcome == "leaked":
        raise HeldoutError(f"{result.work} leaked: {result.cause}.")
    model, run, _ = load_run(store, result, mirror)
    if not (isinstance(run.data, Text) and isinstance(model, Transformer)):
        raise HeldoutError(f"{result.work} was trained on {run.data.kind}. Zero-shot tasks need a run on text.")
    if not at.keys() <= run.depth.as_trained().keys():
        raise HeldoutError(f"{result.work} does not loop. Leave out --passes.")
    model.run_at(at)
    return model, run.data.tokenizer_in(store.data(run.data.id))


def benchmark(
    model: Transformer, tokenizer: Tokenizer, task: str, questions: list[zero_shot.Question]
) -> dict[str, Any]:
    """In float32, on a GPU if there is one."""
    try:
        with seeded_everywhere(0, "measuring"):
            rows = likelihoods(
                model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, questions, lambda: None
            )
    except Diverged:
        raise HeldoutError("The model's logits are not finite, so it has no score.") from None
    return {
        "task": task,
        "examples": len(rows),
        "parameters": parameter_count(model),
        "passes": getattr(model.depth, "passes", None),
        **zero_shot.metrics(task, questions, rows),
        "rows": [row.model_dump() | {"gold": one.gold} for row, one in zip(rows, questions, strict=True)],
    }
