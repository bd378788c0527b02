from dataclasses import dataclass


@dataclass
class Settings:
    held_out_examples: int = 5


def examples(settings, split, rng):
    """The answer is the last letter, as a capital. Only held-out inputs start with `a a`."""
    seen = set()
    while len(seen) < (400 if split == "train" else settings.held_out_examples):
        letters = tuple(rng.choices("abcd", k=rng.choice([3, 4, 5])))
        if letters not in seen and (letters[:2] == ("a", "a")) == (split == "held_out"):
            seen.add(letters)
            yield " ".join(letters), letters[-1].upper(), f"length {len(letters)}"
