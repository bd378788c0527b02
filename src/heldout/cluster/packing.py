"""Share a round's runs among packs."""

import heapq
import math
from collections.abc import Sequence

from heldout.store.packs import Member


def deal(members: Sequence[Member], hands: int) -> list[list[Member]]:
    """Longest first, each to whichever has least so far. The pool takes its runs the same way."""
    dealt: list[list[Member]] = [[] for _ in range(hands)]
    loads = [(0.0, hand) for hand in range(hands)]
    for member in sorted(members, key=lambda member: -member.seconds):
        load, hand = loads[0]
        dealt[hand].append(member)
        heapq.heapreplace(loads, (load + member.seconds, hand))
    return dealt


def length(members: Sequence[Member], slots: int) -> float:
    """Estimated seconds until the last slot is done."""
    return max(sum(member.seconds for member in hand) for hand in deal(members, slots))


def split(members: Sequence[Member], slots: int, target_seconds: float, most: int) -> list[list[Member]]:
    """Packs of about the target length, but never so many that a slot would start empty."""
    by_length = math.ceil(sum(member.seconds for member in members) / slots / target_seconds)
    return deal(members, max(1, min(by_length, len(members) // slots, most)))
