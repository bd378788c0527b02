"""A layer from the user's own file."""

import inspect

from torch import Tensor, nn

from heldout.errors import HeldoutError
from heldout.models.attention import Layout, one_a_row
from heldout.models.weights import build_user_module
from heldout.specs.parts import UserModule


def takes_layout(layer: nn.Module) -> bool:
    """By name, since a layer from another code base may have other optional arguments, such as a mask."""
    try:
        return "layout" in inspect.signature(layer.forward).parameters
    except ValueError:  # TorchScript has no signature
        return False


class OwnLayer(nn.Module):
    """A mixer or a block. Without a `layout` to tell it where examples end, it gets one a row."""

    def __init__(self, settings: UserModule, width: int, layer: int) -> None:
        super().__init__()
        self.file, self.own = settings.file, build_user_module(settings, width, layer=layer)
        self.passes_layout = takes_layout(self.own)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        if self.passes_layout:
            return self._checked(self.own(x, layout=layout), x)
        return one_a_row(lambda rows: self._checked(self.own(rows), rows), x, layout)

    def _checked(self, given: object, x: Tensor) -> Tensor:
        """Recurrent layers often return their state too, after the output."""
        output = given[0] if isinstance(given, tuple | list) and given else given
        if not isinstance(output, Tensor) or output.shape != x.shape:
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise HeldoutError(f"{self.file}: forward must return a tensor of x's shape {list(x.shape)}, not {found}.")
        return output


build = OwnLayer
