"""Doubts that show only once all of a test's files are read."""

from collections.abc import Iterator
from itertools import chain, islice

from heldout.errors import count, some
from heldout.settings.tables import folded
from heldout.tasks.columns import Places, columns_line, hinted_role, is_wordy, name_of
from heldout.tasks.example_files import ExampleFile
from heldout.tasks.examples import Examples

_MOST_CATEGORIES = 200

Read = list[tuple[ExampleFile, Examples]]  # train comes first


def doubts_about(read: Read) -> Iterator[str]:
    yield from _header_as_example(read)
    for file, _ in read[1:]:
        if cause := _disagreement(read[0][0], file):
            yield f"{file.path}: {cause}"
    yield from _third_column(read)


def _header_as_example(read: Read) -> Iterator[str]:
    for file, examples in read:
        if not file.first_row:
            continue
        (line, row, _), first = file.first_row, (examples.inputs[0], examples.targets[0])
        alike = [other for _, other in read if (other.inputs[0], other.targets[0]) == first]
        cells, lone = [set(cell.split()) for cell in first], set(" ".join(first).split())
        for _, other in read:
            begin = int(any(other is one for one in alike))
            for text in chain(islice(other.inputs, begin, None), islice(other.targets, begin, None)):
                if not lone:
                    break
                lone.difference_update(text.split(" "))
        is_shared = len(alike) > 1 and len({tuple(one.inputs[:2]) for one in alike}) > 1
        is_short = all(len(cell) <= 3 for cell in cells) and not any(map(str.isdigit, "".join(first)))
        odd = [bool(cell & lone or hinted_role(text)) for cell, text in zip(cells, first, strict=True)]
        if is_shared and (all(odd) or (is_short and any(odd))):
            why = f"{len(alike)} files open with it, and it has words like titles or that occur nowhere else"
        elif is_short and len(examples) > 4 and any(t in lone and len(t) > 1 and hinted_role(t) for t in first):
            why = "it has a word like a title that occurs nowhere else"
        elif len(examples) > 4 and all(cell <= lone for cell in cells) and _is_odd_one_out(examples):
            why = "its words occur nowhere else"
        else:
            continue
        named = "" if file.columns else f", or name the columns, as in {Places((0,), 1).setting(row)}"
        yield (
            f"{file.path}:{line}: could be a header or an example, since {why}. Add `header: true` or "
            f"`header: false`{named}."
        )
        return


def _is_odd_one_out(examples: Examples) -> bool:
    """Where every row has words of its own, the first stands out only by looking like two titles."""
    first, *others = (f"{given} {target}".split(" ") for given, target, _ in islice(examples.rows(), 200))
    if len(first) == 2:
        return first in (["0", "1"], ["1", "2"]) or any(letter.isalpha() for letter in "".join(first))
    seen, repeating = set[str](), 0
    for words in others:
        repeating += not seen.isdisjoint(words)
        seen.update(words)
    return 2 * repeating > len(others) and len(seen) < sum(map(len, others)) / 2


def _disagreement(train: ExampleFile, other: ExampleFile) -> str | None:
    def roles(file: ExampleFile) -> dict[str, str]:
        used = file.places.roles()
        return {folded(title): used.get(index, "unused") for index, title in enumerate(file.titles) if title.strip()}

    ours, theirs = roles(train), roles(other)
    for index, title in enumerate(other.titles):
        here, there = theirs.get(folded(title)), ours.get(folded(title))
        if there and here != there and {here, there} & {"input", "target"}:
            line = train.places.setting(train.titles)
            return f"'{name_of(other.titles, index)}' would be {_a(here)}, but in train it is {_a(there)}. Add {line}."
    needed = {name for name, role in ours.items() if role in ("input", "target")}
    if ours and theirs and (train.by_order or other.by_order) and not needed <= set(theirs):
        return (
            f"has the columns {some(other.titles)}, but {train.path.name} has {some(train.titles)}. Give them the "
            f"same header, or go by their order with {columns_line(['1'], '2')}."
        )
    for named, unnamed in ((train, other), (other, train)):
        is_reversed = named.is_table and named.titles and named.places.target < named.places.inputs[0]
        if is_reversed and unnamed.by_order and not unnamed.titles:
            return (
                f"{named.path.name} has its target before its input, and {unnamed.path.name} has no header to say "
                "which comes first. Give both the same header."
            )
    return None


def _a(role: str | None) -> str:
    return "unused" if role == "unused" else f"the {role}"


def _third_column(read: Read) -> Iterator[str]:
    """A category is shared by many rows. A third column that is not may be the real target."""
    third = [(file, examples) for file, examples in read if file.by_order and file.places.category is not None]
    kinds = list({name for _, examples in third for name in examples.categories})
    rows = sum(len(examples) for _, examples in third)
    if rows >= 8 and len(kinds) > min(_MOST_CATEGORIES, rows / (5 if is_wordy(kinds) else 2)):
        file = third[0][0]
        yield (
            f"{file.path}: its third column would be a category, but it has {count(len(kinds), 'value')} in "
            f"{rows:,} rows. Say which columns to use, as in {Places((0,), 1).setting(file.titles)} or "
            f"{Places((0, 1), 2).setting(file.titles)}."
        )
