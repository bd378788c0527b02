"""Both sets again."""

from typing import Any

from heldout.models.transformer import Transformer
from heldout.scoring.scorer import Scorer
from heldout.specs.measures import Measure


def measure(settings: Measure, model: Transformer, scorer: Scorer) -> dict[str, Any]:
    return scorer.whole_sets(model)
