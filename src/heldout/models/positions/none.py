"""No positions."""

from heldout.models.positions import Positions

build = Positions
