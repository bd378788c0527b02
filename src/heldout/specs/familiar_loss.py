"""Settings of the measure that breaks ties in tuning."""

from typing import ClassVar, Literal

from heldout.specs.cost import Load
from heldout.specs.design import Design
from heldout.specs.measures import Measure
from heldout.specs.metrics import Declared
from heldout.specs.parts import Network


class FamiliarLoss(Measure):
    """The mean cross-entropy of the familiar set's answer tokens."""

    scores: ClassVar[Declared] = {"familiar_loss": True}
    takes = Network

    kind: Literal["familiar_loss"]

    def flops(self, design: Design, example: Load, examples: int) -> float:
        return super().flops(design, example, examples) / 2
