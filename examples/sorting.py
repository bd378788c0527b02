"""A task of one's own: sort digits. Train has short lists, and longer ones are held out."""

import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Settings:
    longest_trained: int = 8
    longest_held_out: int = 12


def examples(settings: Settings, split: str, rng: random.Random) -> Iterator[tuple[str, str, str]]:
    if split == "train":
        count, lengths = 20_000, range(4, settings.longest_trained + 1)
    else:
        count, lengths = 1000, range(settings.longest_trained + 1, settings.longest_held_out + 1)
    for _ in range(count):
        digits = rng.choices("0123456789", k=rng.choice(lengths))
        yield " ".join(digits), " ".join(sorted(digits)), f"length {len(digits)}"
