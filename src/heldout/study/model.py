"""Settings of the transformer's body and of its training."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from heldout.study.settings import Count, Mistake, Natural, NonNegative, Number, Positive, Settings, Share, Whole

Beta = Annotated[float, Field(ge=0, lt=1), Number]
_PRECISIONS = {"bf16": "bfloat16", "fp32": "float32"}


class ModelSettings(Settings):
    revision: ClassVar[int] = 1

    layers: Annotated[int, Field(ge=1, le=1000), Whole] = 6
    width: Annotated[int, Field(ge=2, le=2**20), Whole] = 384
    heads: Count = 6
    feed_forward: Count = 4
    """The feed-forward layer's width, as a multiple of `width`."""
    positions: Literal["learned", "rotary"] = "learned"
    """A COGS test takes rotary unless this is given."""

    def check(self) -> None:
        """Checks across keys, which hold only once all overrides are merged."""
        if self.width % self.heads:
            fitting = [str(heads) for heads in range(1, 17) if self.width % heads == 0]
            raise Mistake(
                f"a width of {self.width} cannot be split among {self.heads} heads. "
                f"Set heads to one of {', '.join(fitting)}."
            )
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise Mistake("rotary positions need width / heads to be even. Change width or heads.")


class TrainSettings(Settings):
    revision: ClassVar[int] = 1

    steps: Count = 2000
    batch_size: Annotated[int, Field(ge=1, le=10**6), Whole] = 64
    """Examples in a step."""
    learning_rate: Positive = 1e-3
    warmup_steps: Natural = 100
    decay_share: Share = 0.3
    """The last share of the steps, over which the rate falls linearly toward zero."""
    weight_decay: NonNegative = 0.1
    """AdamW's decay, on matrices only."""
    beta1: Beta = 0.9
    beta2: Beta = 0.98
    clip: NonNegative = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    precision: Annotated[
        Literal["float32", "bfloat16"], BeforeValidator(lambda given: _PRECISIONS.get(str(given), given))
    ] = "float32"
    """bfloat16 (or bf16) is autocast: weights, top-k choices and the loss stay float32."""
    threads: Annotated[int, Field(ge=1, le=1024), Whole] = 1
    """CPU threads of one run. Sums come out differently with another count, so it is part of the run."""


class Overrides(Settings):
    """What an arm, a test or a line of runs may change. Only the keys that it names apply."""

    model: ModelSettings | None = None
    train: TrainSettings | None = None
