"""A study's tuning: its table, and how the recorded choices stand to the trials."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from heldout.analysis.choosing import rebuilt, trial_loss, trial_score
from heldout.analysis.table import Table, Value
from heldout.store.choices import read_choice
from heldout.study.axes import words

if TYPE_CHECKING:
    from heldout.analysis.study import Analysis


def trials(analysis: "Analysis") -> Table:
    """tuning.csv. It has no held-out score: `score` is what the choice goes by."""
    study, evaluator, rows = analysis.study, analysis.evaluator, list[tuple[Value, ...]]()
    for run in (run for run in study.runs if run.is_trial and run.id in analysis.evaluated):
        tuning, result = study.tunings[run.tuning], analysis.evaluated[run.id].result
        index, candidate = next((i, one) for i, one in enumerate(tuning.candidates) if run.id in one.trials)
        losses = dict(zip(candidate.trials, candidate.losses, strict=False))
        figures = trial_score(tuning, run.id, evaluator), trial_loss(losses[run.id], evaluator) if losses else None
        chosen = analysis.survey.choices[run.tuning] == index if run.tuning in analysis.survey.choices else None
        place = (study.name, run.round, run.test, run.arm, run.seed, run.id, *map(run.values.get, study.axes))
        shown = (None, None, "withheld") if run.id in analysis.withheld else (*figures, result.outcome)
        rows.append((*place, tuning.by, *shown, chosen, round(result.train_seconds, 3)))
    place_titles = ("study", "round", "test", "arm", "seed", "run_id", *study.axes)
    return Table((*place_titles, "by", "score", "familiar_loss", "state", "chosen", "train_seconds"), rows)


def doubts(analysis: "Analysis") -> Iterator[str]:
    """Each recorded choice that the trials do not bear out."""
    store, study, choices = analysis.store, analysis.study, analysis.survey.choices
    for id_, run in {run.tuning: run for run in reversed(study.runs) if run.tuning in choices}.items():
        tuning, record = study.tunings[id_], read_choice(store, study.name, id_)
        said = f"The choice of {words(tuning.candidates[choices[id_]].values)} for {run.arm} on {run.place} stands"
        now = rebuilt(tuning, analysis.evaluator)
        if record is None:
            yield f"{said}, but its record {store.choice(study.name, id_)} is missing."
        if now is None:
            yield f"{said}, but cannot be rebuilt, since a tuning run is missing."
        elif now.chosen != choices[id_]:
            yield f"{said}, but its tuning runs now favour {words(tuning.candidates[now.chosen].values)}."
        elif record and now.tried != record.tried:
            yield f"{said}, but its tuning runs no longer have the scores that were recorded with it."
