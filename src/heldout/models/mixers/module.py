"""The user's own mixer."""

from heldout.models.own_layer import OwnLayer

build = OwnLayer
