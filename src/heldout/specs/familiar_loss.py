"""Settings of the measure that breaks ties in tuning."""

from typing import ClassVar, Literal

from heldout.specs.design import Design
from heldout.specs.flops import Load
from heldout.specs.measures import Measure


class FamiliarLoss(Measure):
    """The mean cross-entropy of the familiar set's answer tokens."""

    scores: ClassVar[dict[str, bool]] = {"familiar_loss": True}

    kind: Literal["familiar_loss"]

    def applies(self, design: Design) -> bool:
        return design.learner.has_model

    def flops(self, design: Design, example: Load, examples: int) -> float:
        return super().flops(design, example, examples) / 2
