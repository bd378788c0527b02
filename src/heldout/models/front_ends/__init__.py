"""Front ends turn tokens into first vectors. The module named for a kind has its `build`."""

from heldout.models.outputs import FirstVectors

__all__ = ["FirstVectors"]
