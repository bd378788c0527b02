"""Settings of the depth schemes. Each kind is built by the module of its name in `models.depths`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from heldout.study.plugins import UserModule
from heldout.study.settings import Count, Listed, Mistake, Natural, NonNegative, Settings

Passes = Annotated[int, Field(ge=1, le=1000), Listed]


class DepthSettings(Settings):
    revision: ClassVar[int] = 1


class Standard(DepthSettings):
    """Each layer once."""

    kind: Literal["standard"]


class Looped(DepthSettings):
    head: Natural = 1
    """Layers run once, first."""
    tail: Natural = 1
    """Layers run once, last. The model's other layers are the Body."""
    passes: Passes = 2
    """Times that the Body runs in training: r."""


class AbbieC(Looped):
    """AbbIE-C: the next state is B(h), where B is the Body."""

    kind: Literal["abbie_c"]


class AbbieD(Looped):
    """AbbIE-D: the next state is B(h) + h."""

    kind: Literal["abbie_d"]
    reading: Literal["literal", "skip_between_passes", "norm_before_tail", "ends_in_norm", "averaged", "anchored"] = (
        "literal"
    )
    """How the paper's formula is read; [Models](models.md) gives each."""


class Recurrent(Looped):
    """Recurrent depth (Geiping et al. 2025): a random first state, the input fed to every pass, sandwich norms."""

    kind: Literal["recurrent"]
    sampled: bool = False
    """Draw r for each step, with `passes` as its mean."""
    backprop_passes: Count = 8
    """Gradients go through only this many of the last passes."""
    state_scale: NonNegative = 1.0
    """Multiplies the first state; 0 makes it zero."""

    @model_validator(mode="after")
    def _can_vary(self) -> Self:
        if self.sampled and self.passes < 2:
            raise Mistake("a sampled r is at least 1, so its mean must be 2 or more.", "passes")
        return self


AnyDepth = Annotated[Standard | AbbieC | AbbieD | Recurrent | UserModule, Field(discriminator="kind")]
