"""The safetensors format, a piece at a time.

The library would copy all of a GPU's tensors to the host at once, and refuses tied weights.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from functools import cache

import safetensors.torch
import torch
from torch import Tensor

_PIECE_BYTES = 2**24


def pieces_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> Iterator[memoryview]:
    """The file's content. Tensors may share memory or be views, as a user's tied weights are."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    begin = 0
    for name in names:
        value, end = tensors[name], begin + tensors[name].nbytes
        header[name] = {"dtype": _name_of(value.dtype), "shape": value.shape, "data_offsets": (begin, end)}
        begin = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(struct.pack("<Q", len(text)) + text)
    for name in names:
        if tensors[name].numel():
            flat = tensors[name].detach().contiguous().as_strided((tensors[name].numel(),), (1,))
            yield from (piece.cpu().numpy().data for piece in flat.view(torch.uint8).split(_PIECE_BYTES))


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(json.loads(safetensors.torch.save({"x": torch.empty(0, dtype=dtype)})[8:])["x"]["dtype"])
