"""A zero-shot benchmark."""

from typing import Any

from heldout.data.datasets import read_answers, require_dataset
from heldout.models.transformer import Transformer, device_of
from heldout.scoring.likelihood import likelihoods
from heldout.scoring.prediction import precision
from heldout.scoring.scorer import Scorer
from heldout.tasks.text import Text
from heldout.tasks.zero_shot import ZeroShot


def measure(settings: ZeroShot, model: Transformer, scorer: Scorer) -> dict[str, Any]:
    store, text = scorer.store, scorer.run.data
    assert isinstance(text, Text)
    questions = read_answers(store, require_dataset(store, settings.zero_shot.id))
    with precision(scorer.run, device_of(model)):
        rows = likelihoods(model, text.tokenizer_in(store.data(text.id)), questions, scorer.between)
    return {"rows": [row.model_dump() for row in rows]}
