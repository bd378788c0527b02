"""SCAN (Lake and Baroni 2018; template and filler splits by Loula), made from its grammar."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from heldout.errors import HeldoutError
from heldout.study.public_data import Scan
from heldout.tasks.examples import SEEN, Examples, set_familiar_aside

_VERBS = ("look", "walk", "run", "jump")  # in the order that the filler splits admit them


class Command(NamedTuple):
    text: str
    actions: str
    phrases: tuple[str, ...]


def _phrases() -> Iterator[tuple[str, list[str]]]:
    for verb in (*_VERBS, "turn"):
        act = [] if verb == "turn" else [f"I_{verb.upper()}"]
        if act:
            yield verb, act
        for side in ("left", "right"):
            turn = f"I_TURN_{side.upper()}"
            yield f"{verb} {side}", [turn, *act]
            yield f"{verb} opposite {side}", [turn, turn, *act]
            yield f"{verb} around {side}", [turn, *act] * 4


def commands() -> Iterator[Command]:
    clauses = [
        Command(phrase + suffix, " ".join(actions * times), (phrase,))
        for phrase, actions in _phrases()
        for times, suffix in enumerate(("", " twice", " thrice"), 1)
    ]
    yield from clauses
    for a in clauses:
        for b in clauses:
            yield Command(f"{a.text} and {b.text}", f"{a.actions} {b.actions}", a.phrases + b.phrases)
            yield Command(f"{a.text} after {b.text}", f"{b.actions} {a.actions}", a.phrases + b.phrases)


class _Rule(NamedTuple):
    """Phrases that put a command in test, keep it out of train, and keep it out of both."""

    tested: set[str]
    untrained: set[str]
    dropped: set[str]
    primitive: str | None = None


def _rule(split: str) -> _Rule:
    if split == "addprim_jump":
        jumps = {phrase for phrase, _ in _phrases() if phrase.startswith("jump")}
        return _Rule(jumps, jumps, set(), "jump")
    if split == "addprim_turn_left":
        return _Rule({"turn left"}, {"turn left"}, set(), "turn left")
    if split.startswith("filler_num") or split == "template_jump_around_right":
        admitted = int(split[-1]) if split.startswith("filler_num") else 3
        untrained = {f"{verb} around right" for verb in _VERBS[admitted:]}
        return _Rule({"jump around right"}, untrained, {"turn around right"})
    template = split.removeprefix("template_").replace("_", " ")
    phrases = {f"{verb} {template}" for verb in _VERBS}
    return _Rule(phrases, phrases, {f"turn {template}"})


def split_by_rule(split: str) -> tuple[Examples, Examples]:
    """Train and test, equal to upstream's files as multisets of lines."""
    if split == "length":
        sized = [(command, command.actions.count(" ") + 1) for command in commands()]
        return (
            Examples.of((c.text, c.actions, SEEN) for c, size in sized if size <= 22),
            Examples.of((c.text, c.actions, f"{size} actions") for c, size in sized if size > 22),
        )
    rule, train, test, primitive = _rule(split), [], [], []
    for text, actions, phrases in commands():
        if text == rule.primitive:
            primitive.append((text, actions, SEEN))
        elif rule.dropped.isdisjoint(phrases):
            if rule.untrained.isdisjoint(phrases):
                train.append((text, actions, SEEN))
            elif tested := [phrase for phrase in phrases if phrase in rule.tested]:
                test.append((text, actions, tested[0]))
    # The bare primitive is repeated until it is a tenth of train.
    return Examples.of(train + primitive * (len(train) // 9)), Examples.of(test)


def read_lines(path: Path, category: str) -> Examples:
    rows = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        command, marker, actions = line.partition(" OUT: ")
        if not marker or not command.startswith("IN: "):
            raise HeldoutError(f"{path}:{number}: is not a SCAN line, 'IN: ... OUT: ...'. Name another file.")
        rows.append((" ".join(command.split()[1:]), " ".join(actions.split()), category))
    return Examples.of(rows)


def generate(settings: Scan, files: dict[str, Path]) -> dict[str, Examples]:
    if files:
        train, held_out = read_lines(files["train"], SEEN), read_lines(files["held_out"], settings.split)
    else:
        train, held_out = split_by_rule(settings.split)
    train, familiar = set_familiar_aside(train, settings.familiar_share, settings.data_seed)
    return {"train": augmented(train, settings.augment), "familiar": familiar, "held_out": held_out}


def augmented(train: Examples, copies: int) -> Examples:
    """Every way of writing each line with the primitives' copies, such as walk2 for I_WALK2."""

    def versions(command: str, actions: str, category: str) -> Iterator[tuple[str, str, str]]:
        verbs = [verb for verb in _VERBS if verb in command.split()]
        for suffixes in product(["", *map(str, range(1, copies + 1))], repeat=len(verbs)):
            texts = command, actions
            for verb, suffix in zip(verbs, suffixes, strict=True):
                texts = texts[0].replace(verb, verb + suffix), texts[1].replace(verb.upper(), verb.upper() + suffix)
            yield *texts, category

    return Examples.of(version for row in train.rows() for version in versions(*row)) if copies else train
