"""Settings of the front ends. Each kind is built by the module of its name in `models.front_ends`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from heldout.study.plugins import UserModule
from heldout.study.settings import Listed, Mistake, NonNegative, Settings, Whole

READER_WIDTH = 32
READER_HEADS = 2
REFINER_WIDTH = 64

Parts = Annotated[int, Field(ge=1, le=2**16), Whole]
Adjustments = Annotated[int, Field(ge=0, le=1000), Listed]


class FrontEndSettings(Settings):
    revision: ClassVar[int] = 1

    def products(self, width: int) -> int:
        """Multiply-adds of matrix products for one token, going forward."""
        return 0


class Table(FrontEndSettings):
    """One learned row per token."""

    kind: Literal["table"]


class KitSettings(FrontEndSettings):
    parts: Parts = 128
    """Rows in the kit."""
    active: Parts = 4
    """Parts mixed for one token."""
    balance: NonNegative = 0.01
    """Weight of the load-balancing loss; 0 turns it off."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.active > self.parts:
            raise Mistake(f"cannot pick {self.active} of {self.parts} parts. Lower active or raise parts.")
        return self


class ReaderSettings(FrontEndSettings):
    parts: Parts = 128
    """Scores that the reader gives, and rows in the matrix that they weigh."""
    refine: Adjustments = 0
    """Times that one small shared network adjusts the scores."""

    @property
    def state_width(self) -> int:
        # Any narrower than `parts`, and dense vectors could not reach the rank of sparse ones.
        return max(128, self.parts)

    def products(self, width: int) -> int:
        reader = 4 * READER_WIDTH**2 + self.state_width * (READER_WIDTH + self.parts)
        refiner = REFINER_WIDTH * (width + self.state_width + self.parts)
        return reader + self.refine * refiner + (self.refine + 1) * self.parts * width


class Sparse(ReaderSettings, KitSettings):
    """A reader scores the parts from context, and the best few are mixed."""

    kind: Literal["sparse"]


class Frozen(ReaderSettings, KitSettings):
    """Sparse, with a random kit that never learns."""

    kind: Literal["frozen"]


class Dense(ReaderSettings):
    """The same reader; all of its scores weigh a matrix of the kit's shape."""

    kind: Literal["dense"]


class Static(KitSettings):
    """Learned scores for each token, with no context; the best few parts are mixed."""

    kind: Literal["static"]

    def products(self, width: int) -> int:
        return self.parts * width


class ClassSnap(FrontEndSettings):
    """The table's row plus its nearest class entry."""

    kind: Literal["class_snap"]
    classes: Parts = 8
    commitment: NonNegative = 0.25
    """Weight of the loss that pulls a row toward its class."""


AnyFrontEnd = Annotated[Table | Sparse | Dense | Static | Frozen | ClassSnap | UserModule, Field(discriminator="kind")]
