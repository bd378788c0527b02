"""What to tell the user of examples that they made: how they were read, and what their scores can mean."""

from collections.abc import Iterator

from heldout.errors import count, some
from heldout.tasks.examples import SETS, Examples, tokens_in

_SHOWN_TOKENS = 24


def shown_tokens(tokens: list[str]) -> str:
    shown = " ".join(f"[{token[:40]}]" for token in tokens[:_SHOWN_TOKENS])
    return f"{shown} ..." if len(tokens) > _SHOWN_TOKENS else shown


def account(sets: dict[str, Examples]) -> list[str]:
    """The first example as tokens, the counts, the vocabulary, and the share of held-out examples with a new token."""
    train, held_out, known = sets["train"], sets["held_out"], sets["train"].tokens()
    first = " -> ".join(shown_tokens(text.split(" ")) for text in (*train.inputs[:1], *train.targets[:1]))
    sizes = ", ".join(f"{len(sets[name]):,} {name.replace('_', '-')}" for name in SETS)
    categories = sorted(set(held_out.categories))
    unseen_percent = 100 * len(_with_unseen(held_out, known)) / max(len(held_out), 1)
    return [
        f"the first example is read as {first}",
        f"examples: {sizes}." + ("" if categories in ([], ["all"]) else f" Held-out categories: {some(categories)}."),
        f"train has a vocabulary of {count(len(known), 'token')}: {some((t[:40] for t in sorted(known)), 12)}. "
        f"{unseen_percent:.3g}% of held-out examples hold an unseen token.",
    ]


def remarks_on(sets: dict[str, Examples], wants_familiar: bool) -> Iterator[str]:
    """What a reader of the scores must know."""
    held_out, known = sets["held_out"], sets["train"].tokens()
    total, shared = count(len(held_out), "held-out example"), set(held_out.inputs).intersection(sets["train"].inputs)
    if both := [given for given in held_out.inputs if given in shared]:
        shown = some((f"'{given[:60]}'" for given in dict.fromkeys(both)), 3)
        yield f"{len(both):,} of {total} also occur in train: {shown}."
    if holding := _with_unseen(held_out, known):
        shown = some((f"'{token[:40]}'" for token in sorted(holding.tokens() - known)), 3)
        yield f"{len(holding):,} of {total} hold a token that train lacks: {shown}."
    if wants_familiar and not sets["familiar"]:
        yield (
            "train has too few distinct inputs to set any aside, so there is no familiar score. "
            "Give a familiar file, or more examples."
        )


def unspaced(sets: dict[str, Examples]) -> str | None:
    """The cause, if most held-out inputs are one long token that train lacks, so that no arm can score."""
    inputs = sets["held_out"].inputs
    lone = [given for given in inputs if " " not in given and len(given) > 1]
    if 2 * len(lone) > len(inputs):
        known = sets["train"].tokens()
        if 2 * len(lone := [given for given in lone if given not in known]) > len(inputs):
            return (
                f"{len(lone):,} of {count(len(inputs), 'held-out input')} are one token that train lacks, such as "
                f"'{lone[0][:40]}', so no arm could learn them."
            )
    return None


def swapped(sets: dict[str, Examples]) -> str | None:
    """The cause, if held-out inputs are made of train's target tokens, and held-out targets of its input tokens."""
    held_out = sets["held_out"]
    given, target = (tokens_in(texts[:5000]) for texts in (sets["train"].inputs, sets["train"].targets))

    def is_crossed(text: str, own: set[str], other: set[str]) -> bool:
        return other.issuperset(tokens := text.split(" ")) and not own.issuperset(tokens)

    crossed = sum(is_crossed(a, given, target) and is_crossed(b, target, given) for a, b, _ in held_out.rows())
    if 2 * crossed > len(held_out):
        return "most held-out inputs look like train's targets, and their targets like its inputs."
    return None


def _with_unseen(examples: Examples, known: set[str]) -> Examples:
    return Examples.of(row for row in examples.rows() if not known.issuperset(f"{row[0]} {row[1]}".split(" ")))
