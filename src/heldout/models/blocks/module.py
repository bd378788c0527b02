"""The user's own block."""

from heldout.models.own_layer import OwnLayer

build = OwnLayer
