"""Settings of feed-forward layers. Each kind is built by the module of its name in `models.feed_forwards`."""

from typing import Literal

from heldout.specs.parts import Part
from heldout.specs.user_module import UserModule


class FeedForwardSettings(Part):
    """Its module's `build(settings, width)` maps [..., width] to the same, in place of each block's own layer."""

    home = "heldout.models.feed_forwards"

    kind: str = "module"


class ModuleFeedForward(UserModule, FeedForwardSettings):
    """A feed-forward layer in your own Python file."""

    kind: Literal["module"] = "module"
