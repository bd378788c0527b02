"""Depth schemes decide which blocks run, and how often. The module named for a kind has its `build`."""

from importlib import import_module

from torch import nn

from heldout.study.design import Design


def build_depth(design: Design, longest: int) -> nn.Module:
    """A module that maps (Stack, first vectors, Layout, flat indices) to the normed last state at those indices."""
    module: nn.Module = import_module(f"{__name__}.{design.depth.kind}").build(design, longest)
    return module
