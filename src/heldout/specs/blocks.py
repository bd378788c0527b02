"""Settings of whole blocks. Each kind is built by the module of its name in `models.blocks`."""

from typing import Literal

from heldout.specs.layers import LayerPart
from heldout.specs.user_module import UserModule


class BlockSettings(LayerPart):
    """What its module builds maps (x, layout) to the next state, with any norms and residuals of its own."""

    home = "heldout.models.blocks"


class ModuleBlock(UserModule, BlockSettings):
    """A whole block in your own Python file."""

    kind: Literal["module"]
