"""Each example beside each run's answer to it."""

from heldout.analysis.evaluation import scored_rows
from heldout.analysis.study import Analysis
from heldout.analysis.table import Table
from heldout.store.results import read_predictions
from heldout.study.runs import Run
from heldout.tasks.checking import marks
from heldout.tasks.examples import END

_COLUMNS = ("round", "test", "arm", "seed", "run_id", "input", "target", "answer", "category", "right")


def predictions(analysis: Analysis, runs: list[Run], name: str) -> Table:
    """The very examples behind these runs' scores on one set. A run that shows no such score has no rows."""
    rows, axes = [], analysis.study.axes
    wanted = {(run.round, run.place, run.arm, run.seed) for run in runs if not run.is_trial}
    for run, score in analysis.scored:
        if (run.round, run.place, run.arm, run.seed) not in wanted or name not in score.sets:
            continue
        if not (sets := analysis.evaluator.answers_of(run.settings.data)):
            continue  # a stream of text has no answers
        given_by_run = read_predictions(analysis.store, score.result)
        answers = given_by_run.get("chosen", {}).get(run.checkpoint, given_by_run)[name]
        has_chosen = name == "held_out" and score.chosen_steps
        chosen = scored_rows(score.result, run.checkpoint if has_chosen else "last", len(sets[name]))
        for index, (given, target, category) in zip(chosen, sets[name].pick(chosen).rows(), strict=True):
            answer = answers[index].removesuffix(END).strip()
            is_right = all(marks(target, answers[index], run.settings.data.has_labels))
            place = (run.round, run.test, run.arm, run.seed, run.id)
            rows.append((*place, given, target, answer, category, is_right, *map(run.values.get, axes)))
    return Table((*_COLUMNS, *axes), rows)
