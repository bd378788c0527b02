"""A study's tuning: its table, and how the recorded choices stand to the trials."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from heldout.analysis.choosing import StoredEvidence
from heldout.analysis.table import Table, Value
from heldout.store.choices import read_choice
from heldout.study.decisions.base import LEFT_OUT

if TYPE_CHECKING:
    from heldout.analysis.study import Analysis


def trials(analysis: "Analysis") -> Table:
    """tuning.csv. It has no held-out score: `score` is what the choice goes by."""
    study, evidence, rows = analysis.study, StoredEvidence(analysis.evaluator), list[tuple[Value, ...]]()
    for run in (run for run in study.runs if run.is_trial and run.id in analysis.evaluated):
        tuning, result = study.tunings[run.tuning], analysis.evaluated[run.id].result
        index, candidate = next((i, one) for i, one in enumerate(tuning.candidates) if run.id in one.trials)
        losses = dict(zip(candidate.trials, candidate.losses, strict=False))
        figures = (
            evidence.value(run.id, tuning.metric),
            evidence.value(losses[run.id], "familiar_loss") if losses else None,
        )
        chosen = analysis.survey.choices[run.tuning] == index if run.tuning in analysis.survey.choices else None
        place = (study.name, run.round, run.test, run.arm, run.seed, run.id, *map(run.values.get, study.axes))
        shown = (None, None, "withheld") if run.id in analysis.withheld else (*figures, result.outcome)
        rows.append((*place, tuning.by, *shown, chosen, round(result.train_seconds, 3)))
    place_titles = ("study", "round", "test", "arm", "seed", "run_id", *study.axes)
    return Table((*place_titles, "by", "score", "familiar_loss", "state", "chosen", "train_seconds"), rows)


def doubts(analysis: "Analysis") -> Iterator[str]:
    """Each recorded choice that its inputs do not bear out."""
    store, study, evidence = analysis.store, analysis.study, StoredEvidence(analysis.evaluator)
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


def rounds_left_out(analysis: "Analysis") -> Iterator[str]:
    for name, gate in analysis.study.gates.items():
        if analysis.study.choices.get(gate.id) == LEFT_OUT:
            yield f"Round {name} is left out: {gate.why_left_out()}."
