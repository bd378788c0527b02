"""The user's own feed-forward layer."""

from heldout.models.user_module import build_user_module

build = build_user_module
