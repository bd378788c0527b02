"""Check predictions against the answers."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from heldout.store.results import SetScores, Tally, WrongAnswer
from heldout.study.data import DataSettings
from heldout.study.grid import GridSettings
from heldout.study.public_data import Cogs
from heldout.tasks import cogs
from heldout.tasks.datasets import DataSet
from heldout.tasks.examples import END, Examples

REVISION = 1  # raise it when checking changes, and stored predictions are checked again
_MISTAKES_KEPT = 3


def check(dataset: DataSet, name: str, examples: Examples, predictions: Sequence[str]) -> SetScores:
    """An answer is right only if it is the whole target and then ends."""
    right = [answer == f"{target} {END}" for answer, target in zip(predictions, examples.targets, strict=True)]
    wrong = [index for index, is_right in enumerate(right) if not is_right]
    grouped = isinstance(dataset.settings, Cogs) and name == "held_out"
    spread = wrong[:: max(1, len(wrong) // _MISTAKES_KEPT)][:_MISTAKES_KEPT]
    return SetScores(
        right=sum(right),
        total=len(right),
        full_size=dataset.full_sizes[name],
        categories=_tallies(examples.categories, right),
        groups=_tallies(map(cogs.group_of, examples.categories), right) if grouped else {},
        first_wrong_step=_first_wrong_steps(dataset.settings, ((examples.targets[i], predictions[i]) for i in wrong)),
        mistakes=[
            WrongAnswer(category=category, input=given, target=target, prediction=predictions[index])
            for index, (given, target, category) in zip(spread, examples.pick(spread).rows(), strict=True)
        ],
    )


def _tallies(keys: Iterable[str], right: Sequence[bool]) -> dict[str, Tally]:
    counts = Counter(zip(keys, right, strict=True))
    return {
        key: Tally(right=counts[key, True], total=counts[key, True] + counts[key, False])
        for key in sorted({key for key, _ in counts})
    }


def _first_wrong_steps(settings: DataSettings, wrong: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Wrong grid answers, by the step whose point is the first wrong one; `end` if they only fail to stop."""
    if not isinstance(settings, GridSettings) or settings.answer != "steps":
        return {}
    steps: Counter[str] = Counter()
    for target, answer in wrong:
        tokens = target.split()
        pairs = zip_longest(tokens, answer.split()[: len(tokens)])
        steps[next((str(i // 2 + 1) for i, (a, b) in enumerate(pairs) if a != b), "end")] += 1
    return dict(sorted(steps.items()))


def check_text(dataset: DataSet, name: str, windows: Sequence[Sequence[float]]) -> tuple[SetScores, float]:
    """Next-token accuracy and the mean loss, from each window's summed loss and count of top choices."""
    tokens = len(windows) * dataset.longest
    scores = SetScores(
        right=int(sum(tops for _, tops in windows)),
        total=tokens,
        full_size=dataset.full_sizes[name] * dataset.longest,
        categories={},
        groups={},
        first_wrong_step={},
        mistakes=[],
    )
    return scores, math.fsum(loss for loss, _ in windows) / tokens
