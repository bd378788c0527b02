"""Rounds whose gate is decided as a command plans, and not in a job."""

from collections.abc import Sequence
from dataclasses import dataclass

from heldout.analysis.choosing import StoredEvidence
from heldout.analysis.evaluation import Evaluator
from heldout.store.layout import Store
from heldout.store.registrations import read_choices
from heldout.store.states import Survey
from heldout.study.decisions.base import LEFT_OUT
from heldout.study.loading import Study


@dataclass(frozen=True)
class _WithVerdicts(StoredEvidence):
    study: Study

    def outcomes(self, hypotheses: Sequence[str]) -> set[str]:
        store, study = self.evaluator.store, self.study
        choices = read_choices(store, study.name)
        runs = {name: study.plans[name].chosen(choices).run_ids() for name in hypotheses}
        outcomes = dict.fromkeys(hypotheses, "incomplete")
        if ready := {name for name in hypotheses if all(store.result(run).exists() for run in runs[name])}:
            from heldout.analysis.study import Analysis  # not on the path of a dry run with nothing to judge

            outcomes |= Analysis(study, Survey(store, study, {}), self.evaluator).registered_outcomes(ready)
        return set(outcomes.values())


def gates(store: Store, study: Study, mirror: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """The rounds that must wait for a later command, and those that are ruled out, each with what to tell the user."""
    waiting: dict[str, str] = {}
    closed: dict[str, str] = {}
    evidence = _WithVerdicts(Evaluator(store, mirror), study)
    for name in study.round_order:
        earlier, anyway = study.rounds_before(name), f"rounds={name} runs it regardless."
        if earlier & closed.keys():
            closed[name] = f"Round {name} is left out, since it comes after one that is. {anyway}"
        elif earlier & waiting.keys():
            waiting[name] = f"Round {name} comes after one that waits for a verdict. {anyway}"
        elif (gate := study.gates.get(name)) and not gate.is_recorded:
            if (ruling := gate.decide(evidence)) is None:
                waiting[name] = f"Round {name} waits for {gate.waits_for()}. {anyway}"
            elif ruling.outcome == LEFT_OUT:
                closed[name] = f"Round {name} is left out: {gate.why_left_out()}. {anyway}"
    return waiting, closed
