"""How much held-out text also occurs in train, found while the tokens stream past."""

import numpy as np
from numpy.typing import NDArray

PASSAGE = 32  # tokens; shorter ones recur by chance in any text
_BLOCK = 1 << 15
_BITS = 24
_ODD = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F)

Tokens = NDArray[np.unsignedinteger]


def _hashes(tokens: Tokens) -> NDArray[np.uint64]:
    """Of the passage that starts at each token. Each step joins two halves, and so doubles the length."""
    hashes = tokens.astype(np.uint64)
    for step, factor in enumerate(_ODD):
        hashes = hashes[: -(1 << step)] * np.uint64(factor) + hashes[1 << step :]
    return hashes * np.uint64(_ODD[0])


class Overlap:
    def __init__(self, held_out: Tokens) -> None:
        self.size = len(held_out)
        self.passages, self.places = np.unique(_hashes(held_out), return_inverse=True)
        self.found, self.tail = np.zeros(len(self.passages), bool), held_out[:0]
        self.sieve = np.zeros(1 << _BITS, bool)  # spares most of train a search
        self.sieve[self.passages >> np.uint64(64 - _BITS)] = True

    def add_train(self, tokens: Tokens) -> None:
        for begin in range(0, len(tokens), _BLOCK):
            block = np.concatenate([self.tail, tokens[begin : begin + _BLOCK]])
            self.tail, hashes = block[1 - PASSAGE :], _hashes(block)
            hashes = np.sort(hashes[self.sieve[hashes >> np.uint64(64 - _BITS)]])
            at = np.searchsorted(self.passages, hashes).clip(max=len(self.passages) - 1)
            self.found[at[self.passages[at] == hashes]] = True

    def share(self) -> float:
        """Of held-out tokens, those that lie in a passage which train has too."""
        if not self.found.any():
            return 0.0
        return float(np.count_nonzero(np.convolve(self.found[self.places], np.ones(PASSAGE, np.int8))) / self.size)
