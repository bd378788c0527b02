"""An optimizer in the user's own file. It stands apart because `UserModule` imports the training settings."""

from typing import Literal

from heldout.specs.optimizers import OptimizerSettings
from heldout.specs.user_module import UserModule


class ModuleOptimizer(UserModule, OptimizerSettings):
    """An optimizer in your own Python file, whose `build(settings, model)` returns a `torch.optim.Optimizer`."""

    kind: Literal["module"]
