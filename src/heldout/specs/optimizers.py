"""Settings of the optimizers. Each kind is built by the module of its name in `training.optimizers`."""

from typing import Literal

from heldout.settings.kinds import Kind


class OptimizerSettings(Kind):
    """Its module's `build(model, train)` gives a `training.optimizers.Optimizer`."""

    home = "heldout.training.optimizers"


class AdamWSettings(OptimizerSettings):
    """With the betas and the weight decay under `train`."""

    kind: Literal["adamw"]
