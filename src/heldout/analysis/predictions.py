"""Each example beside each run's answer to it."""

from heldout.analysis.study import Analysis
from heldout.analysis.table import Table
from heldout.store.results import read_predictions
from heldout.study.runs import Run
from heldout.tasks.checking import marks
from heldout.tasks.examples import END, validation_split

_COLUMNS = ("round", "test", "arm", "seed", "run_id", "input", "target", "answer", "category", "right")


def predictions(analysis: Analysis, runs: list[Run], name: str) -> Table:
    """The very examples behind these runs' scores on one set. A run that shows no such score has no rows."""
    rows, axes = [], analysis.study.axes
    for run in (run for run in runs if not run.is_trial):
        one = analysis.of(run)
        if not (one and one.evaluation and getattr(one.evaluation, name)):
            continue
        if not (sets := analysis.evaluator.answers_of(run.settings.data)):
            continue  # a stream of text has no answers
        made = read_predictions(analysis.store, one.result)
        answers, chosen = made.get("chosen", {}).get(run.checkpoint, made)[name], list(range(len(sets[name])))
        if (name, run.checkpoint) == ("held_out", "best_held_out") and "chosen" in made:
            _, chosen = validation_split(len(chosen), run.settings.train.validation_share, run.settings.data.data_seed)
        for index, (given, target, category) in zip(chosen, sets[name].pick(chosen).rows(), strict=True):
            answer = answers[index].removesuffix(END).strip()
            is_right = all(marks(target, answers[index], run.settings.data.has_labels))
            place = (run.round, run.test, run.arm, run.seed, run.id)
            rows.append((*place, given, target, answer, category, is_right, *map(run.values.get, axes)))
    return Table((*_COLUMNS, *axes), rows)
