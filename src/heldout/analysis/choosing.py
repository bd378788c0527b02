"""Make decisions from the results in the store, and tell where a recorded one is no longer borne out."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from heldout.analysis.evaluation import Evaluator
from heldout.errors import HeldoutError, some
from heldout.store.packs import PackFolder
from heldout.store.registrations import Choice, add_choice, read_choice, read_choices
from heldout.study.decisions.base import LEFT_OUT
from heldout.study.loading import Study


@dataclass(frozen=True)
class StoredEvidence:
    """It hides nothing: a choice may read what no table shows."""

    evaluator: Evaluator

    def has_ended(self, work: str) -> bool:
        return self.evaluator.check(work) is not None

    def has_failed(self, work: str) -> bool:
        return (result := self.evaluator.check(work)) is not None and result.outcome != "finished"

    def value(self, work: str, metric: str) -> float | None:
        return ended.value(metric) if (ended := self.evaluator.of(work)) else None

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


def doubts(study: Study, evaluator: Evaluator) -> Iterator[str]:
    """Each recorded choice that its inputs do not bear out."""
    store, evidence = evaluator.store, StoredEvidence(evaluator)
    first_runs = {id_: run for run in reversed(study.planned) for id_, _ in run.when if id_ in study.choices}
    for id_, run in first_runs.items():
        decision, outcome, record = study.decisions[id_], study.choices[id_], read_choice(store, study.name, id_)
        stands = f"The choice of {decision.words(outcome)} for {run.arm} on {run.place} stands"
        now = decision.decide(evidence)
        if record is None:
            yield f"{stands}, but its record {store.choice(study.name, id_)} is missing."
        if now is None:
            yield f"{stands}, but cannot be rebuilt, since a {decision.kind} run is missing."
        elif now.outcome != outcome:
            yield f"{stands}, but its {decision.kind} runs now favour {decision.words(now.outcome)}."
        elif record and now != record.ruling:
            yield f"{stands}, but its {decision.kind} runs no longer have the scores that were recorded with it."


def rounds_left_out(study: Study) -> Iterator[str]:
    for name, gate in study.gates.items():
        if study.choices.get(gate.id) == LEFT_OUT:
            yield f"Round {name} is left out: {gate.why_left_out()}."
