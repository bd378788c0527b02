"""Where a block from another package may import its base class."""

from heldout.specs.layers import BlockSettings as BlockSettings
