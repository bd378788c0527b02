"""Put an arm's mixers, feed-forward layers and blocks into the stack."""

import inspect
from typing import NamedTuple

from torch import nn

from heldout.models.positions import Positions
from heldout.models.stack import Block, Stack, WholeBlock
from heldout.models.weights import seeded
from heldout.specs.design import Design, at_layer
from heldout.specs.layers import LayerPart
from heldout.specs.model import ModelSettings


class Place(NamedTuple):
    """A kind's `build(settings, width)` also gets each of these that it names."""

    layer: int  # from 0
    model: ModelSettings
    longest: int  # tokens in an example
    positions: Positions


def fill_slots(stack: Stack, design: Design, longest: int, positions: Positions) -> None:
    """The usual layers were drawn first, so what an arm leaves alone starts as in every other arm."""
    places = [Place(layer, design.model, longest, positions) for layer in range(design.model.layers)]
    with seeded(design.seed, "feed-forward"):  # one stream for all layers, as released
        for place, block in zip(places, stack.blocks, strict=True) if design.feed_forward else ():
            assert isinstance(block, Block)
            part = design.feed_forward_at(place.layer)
            block.take_feed_forward(_built(part, place, block.feed_forward), part.needs_every_token())
    for place, block in zip(places, list(stack.blocks), strict=True):
        assert isinstance(block, Block)
        with seeded(design.seed, f"layer {place.layer}"):
            if design.block:
                stack.blocks[place.layer] = WholeBlock(
                    design, _built(at_layer(design.block, place.layer), place, block)
                )
            elif design.mixer:
                block.attention = _built(design.mixer_at(place.layer), place, block.attention)


def _built(part: LayerPart, place: Place, usual: nn.Module) -> nn.Module:
    """A built-in kind starts with those weights of the usual layer that it has too."""
    build = part.module().build
    named = {name: value for name, value in place._asdict().items() if name in inspect.signature(build).parameters}
    layer: nn.Module = build(part, place.model.width, **named)
    if not part.is_own_code():
        shapes = {name: value.shape for name, value in layer.state_dict().items()}
        layer.load_state_dict({k: v for k, v in usual.state_dict().items() if shapes.get(k) == v.shape}, strict=False)
    return layer
