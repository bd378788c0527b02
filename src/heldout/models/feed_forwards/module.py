"""The user's own feed-forward layer."""

from heldout.models.own_layer import build_own

build = build_own
