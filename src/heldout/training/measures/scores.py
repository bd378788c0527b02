"""Both sets again."""

from typing import Any

from heldout.models.transformer import Transformer
from heldout.study.measure_kinds import Measure
from heldout.training.scoring import Scorer


def measure(settings: Measure, model: Transformer, scorer: Scorer) -> dict[str, Any]:
    return scorer.whole_sets(model)
