"""The runs of tuning's two stages.

Each judged seed is planned once for each candidate. Until the choice is made, one run that is never trained stands in
for those alternatives, in counts, in messages and in what is registered.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from heldout.settings.base import Mistake, digest
from heldout.specs.measures import FamiliarLoss, Measure
from heldout.specs.model import TrainSettings
from heldout.study.decisions.tuning import Candidate, TuneBy, Tuning
from heldout.study.runs import Run, work_id
from heldout.study.schema import StudySettings, given_keys
from heldout.study.sizes import estimated_training_flops

_LOSS = FamiliarLoss(kind="familiar_loss")


def two_stages(by: TuneBy, trials: Sequence[list[Run]], judged: Sequence[list[Run]]) -> tuple[Tuning, list[Run]]:
    """Both arguments have the seeds of each candidate."""
    first = trials[0][0].settings
    measures = (_LOSS,) if _LOSS.applies(first) and first.data.has_familiar else ()
    candidates = []
    for seeds in trials:
        ids = tuple(run.id for run in sorted(seeds, key=lambda run: run.seed))
        losses = tuple(work_id(id_, one) for id_ in ids for one in measures)
        candidates.append(Candidate(values=seeds[0].tuned, trials=ids, losses=losses))
    id_ = (tuning := Tuning(by=by, candidates=tuple(candidates))).id
    runs = [
        replace(run, tuning=id_, is_trial=True, measures=measures, checkpoint="last") for own in trials for run in own
    ]
    dearest = max(range(len(judged)), key=lambda index: estimated_training_flops(judged[index][0].settings))
    recipe = digest([id_, [seeds[0].recipe for seeds in judged]])
    for alternatives in zip(*judged, strict=True):
        like = alternatives[dearest]
        name = f"{like.settings.data.kind}-tuned-s{like.seed}-{digest([id_, [run.id for run in alternatives]])[:12]}"
        runs.append(replace(like, id=name, recipe=recipe, tuning=id_, tuned=(), when=((id_, None),)))
        for outcome, run in enumerate(alternatives):
            runs.append(replace(run, tuning=id_, when=((id_, outcome),), stand_in=name))
    return tuning, runs


def with_shared_measures(runs: list[Run]) -> list[Run]:
    """A trial may be a judged run of another line too. A run is packed once, so each place lists all its measures."""
    trials = {run.id for run in runs if run.is_trial}
    measures: dict[str, dict[str, Measure]] = defaultdict(dict)
    for run in runs:
        if run.id in trials:
            measures[run.id] |= {measure.id: measure for measure in run.measures}
    return [replace(run, measures=tuple(measures[run.id].values())) if run.id in trials else run for run in runs]


def reserved_share(study: StudySettings, rounds: Sequence[str], test: str) -> float | None:
    """The share of a test's examples that a choice in these rounds may read, if that could be held-out ones."""
    shares = dict(_reserving(study, rounds, test))
    if len(shares) > 1:
        message = f"sets another share of '{test}' aside than an earlier line. Give both one train.validation_share."
        raise Mistake(message, *list(shares.values())[-1])
    return next(iter(shares), None)


def _reserving(study: StudySettings, rounds: Sequence[str], test: str) -> Iterator[tuple[float, tuple[str | int, ...]]]:
    for name in rounds:
        for index, line in enumerate(study.rounds[name].runs):
            # One draw's familiar set may have another's held-out examples.
            is_drawn = study.tests[test].drawn == "per_seed" or "test.draw" in line.vary
            if line.tune and test in line.tests and (line.tune.by == "held_out_share" or is_drawn):
                given = given_keys(study) | given_keys(study.tests[test]) | given_keys(line)
                share = given.get("train.validation_share", TrainSettings().validation_share)
                yield share, ("rounds", name, "runs", index, "tune")
