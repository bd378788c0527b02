"""Make decisions from the results in the store.

A pool does so before it trains the runs that wait on them, with `python -m heldout.analysis.choosing PACK_FOLDER`.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from heldout.analysis.evaluation import Evaluator
from heldout.errors import HeldoutError, explained, some
from heldout.store.choices import Choice, add_choice, read_choices
from heldout.store.packs import PackFolder


@dataclass(frozen=True)
class StoredEvidence:
    """It hides nothing: a choice may read what no table shows."""

    evaluator: Evaluator

    def has_ended(self, work: str) -> bool:
        return self.evaluator.of(work) is not None

    def has_failed(self, work: str) -> bool:
        return (ended := self.evaluator.of(work)) is not None and ended.evaluation is None

    def value(self, work: str, metric: str) -> float | None:
        return ended.score.value(metric) if (ended := self.evaluator.of(work)) else None

    def outcomes(self, hypotheses: Sequence[str]) -> set[str]:
        raise HeldoutError("A decision that is made in a job cannot read a verdict.")


def choose_for(folder: PackFolder) -> None:
    """Record the choices that the pack needs and that are not yet made."""
    pack, store = folder.read(), folder.store()
    evidence, choices = StoredEvidence(Evaluator(store)), read_choices(store, pack.study)
    for decision in pack.decisions:
        waiting = [member for member in pack.members if decision.id in dict(member.when)]
        if decision.id in choices or not any(member.may_be_trained(choices) for member in waiting):
            continue
        if (ruling := decision.decide(evidence)) is None:
            missing = [work for work in decision.inputs() if not evidence.has_ended(work)]
            causes = some((evidence.evaluator.problems.get(work, work) for work in missing), 3)
            raise HeldoutError(f"No setting can be chosen without the {decision.kind} runs' scores: {causes}.")
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        add_choice(store, pack.study, Choice(time=now, decision=decision, ruling=ruling))
        choices[decision.id] = ruling.outcome
        folder.say(f"Chose {decision.words(ruling.outcome)} for {waiting[0].arm} on {waiting[0].test}.")


if __name__ == "__main__":
    with explained():
        choose_for(PackFolder(Path(sys.argv[1])))
