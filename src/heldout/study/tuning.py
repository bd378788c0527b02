"""The rule by which a setting is chosen, and the runs of its two stages.

Trials are ordinary runs. Each judged seed is one run that waits, with a real run as its option for each candidate.
So everything can be planned, registered and packed before the choice, which then only picks among the options.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from heldout.settings.base import Fields, Mistake, digest
from heldout.specs.familiar_loss import FamiliarLoss
from heldout.specs.measures import Measure
from heldout.specs.model import TrainSettings
from heldout.study.axes import Point
from heldout.study.runs import Run, work_id
from heldout.study.schema import StudySettings, TuneBy, given_keys
from heldout.study.sizes import estimated_training_flops

_LOSS = FamiliarLoss(kind="familiar_loss")


class Candidate(Fields):
    values: Point
    trials: tuple[str, ...]  # run ids
    losses: tuple[str, ...]  # the work that measures each one's familiar loss, if it can have one


class Tuning(Fields):
    """All that decides one choice."""

    by: TuneBy
    candidates: tuple[Candidate, ...]

    @property
    def id(self) -> str:
        return digest([self.by, [one.trials for one in self.candidates]])[:16]

    def works(self) -> list[str]:
        return [work for one in self.candidates for work in (*one.trials, *one.losses)]

    def edges(self, index: int) -> list[str]:
        """The keys on which a better value than this candidate's may lie outside the grid. None lies below 0."""
        found = []
        for key, value in self.candidates[index].values:
            tried = {other for one in self.candidates if not isinstance(other := dict(one.values)[key], str)}
            if len(tried) > 1 and value and value in (min(tried), max(tried)):
                found.append(key)
        return found


def two_stages(by: TuneBy, trials: Sequence[list[Run]], judged: Sequence[list[Run]]) -> tuple[Tuning, list[Run]]:
    """Both arguments have the seeds of each candidate."""
    first = trials[0][0].settings
    measures = (_LOSS,) if first.learner.has_model and first.data.has_familiar else ()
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
    for own in zip(*judged, strict=True):
        like, options = own[dearest], tuple(replace(run, tuning=id_) for run in own)
        name = f"{like.settings.data.kind}-tuned-s{like.seed}-{digest([id_, [run.id for run in own]])[:12]}"
        runs.append(replace(like, id=name, recipe=recipe, tuning=id_, tuned=(), options=options))
    return tuning, runs


def with_shared_measures(runs: list[Run]) -> list[Run]:
    """A trial may be a judged run of another line too. A run is packed once, so each place lists all its measures."""
    trials = {run.id for run in runs if run.is_trial}
    measures: dict[str, dict[str, Measure]] = defaultdict(dict)
    for one in (one for run in runs for one in run.possible if one.id in trials):
        measures[one.id] |= {measure.id: measure for measure in one.measures}

    def whole(run: Run) -> Run:
        if run.options:
            return replace(run, options=tuple(map(whole, run.options)))
        return replace(run, measures=tuple(measures[run.id].values())) if run.id in trials else run

    return list(map(whole, runs))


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
