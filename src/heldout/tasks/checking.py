"""Check predictions against the answers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from heldout.settings.base import Fields
from heldout.tasks.examples import END, Examples

if TYPE_CHECKING:
    from heldout.tasks.base import Contents

REVISION = 1  # raise it when checking changes, and stored predictions are checked again
_MISTAKES_KEPT = 3


class Tally(Fields):
    right: int
    total: int


class WrongAnswer(Fields):
    category: str
    input: str
    target: str
    prediction: str


class SetScores(Tally):
    full_size: int  # more than `total` if the set was capped
    categories: dict[str, Tally]
    groups: dict[str, Tally]
    first_wrong_step: dict[str, int]
    mistakes: list[WrongAnswer]

    @property
    def score(self) -> float | None:
        return self.right / self.total if self.total else None


def check(dataset: "Contents", name: str, examples: Examples, predictions: Sequence[str]) -> SetScores:
    """An answer is right only if it is the whole target and then ends."""
    right = [answer == f"{target} {END}" for answer, target in zip(predictions, examples.targets, strict=True)]
    wrong = [index for index, is_right in enumerate(right) if not is_right]
    steps = (dataset.settings.first_wrong_step(examples.targets[i], predictions[i]) for i in wrong)
    spread = wrong[:: max(1, len(wrong) // _MISTAKES_KEPT)][:_MISTAKES_KEPT]
    return SetScores(
        right=sum(right),
        total=len(right),
        full_size=dataset.full_sizes[name],
        categories=_tallies(examples.categories, right),
        groups=_tallies(map(dataset.settings.group_of, examples.categories), right) if name == "held_out" else {},
        first_wrong_step=dict(sorted(Counter(filter(None, steps)).items())),
        mistakes=[
            WrongAnswer(category=category, input=given, target=target, prediction=predictions[index])
            for index, (given, target, category) in zip(spread, examples.pick(spread).rows(), strict=True)
        ],
    )


def _tallies(keys: Iterable[str], right: Sequence[bool]) -> dict[str, Tally]:
    counts = Counter(zip(keys, right, strict=True))
    return {
        key: Tally(right=counts[key, True], total=counts[key, True] + counts[key, False])
        for key in sorted({key for key, _ in counts if key})
    }
