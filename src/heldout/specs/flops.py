"""`Design.cost` as functions."""

from heldout.specs.cost import Load as Load
from heldout.specs.design import Design
from heldout.specs.model import ModelSettings


def exact_parameters(design: Design, vocabulary: int, longest: int) -> int | None:
    return design.cost(Load(vocabulary, longest=longest)).parameters


def stated_parameters(design: Design, vocabulary: int, longest: int) -> int:
    return design.cost(Load(vocabulary, longest=longest)).known_parameters


def plain_parameters(model: ModelSettings, vocabulary: int, longest: int) -> int:
    return stated_parameters(Design(model=model), vocabulary, longest)
