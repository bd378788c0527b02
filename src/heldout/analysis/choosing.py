"""Choose each tuned setting from its trials.

A pool does so before it trains the judged seeds, with `python -m heldout.analysis.choosing PACK_FOLDER`.
"""

import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from heldout.analysis.evaluation import Evaluator
from heldout.errors import HeldoutError, explained, some
from heldout.store.choices import Choice, Tried, add_choice, read_choices
from heldout.store.packs import PackFolder
from heldout.study.axes import words
from heldout.study.tuning import Candidate, Tuning

_DIGITS = 10  # so that rounding in the last digit never decides a tie


def trial_score(tuning: Tuning, run_id: str, evaluator: Evaluator) -> float | None:
    """A trial's held-out set is only the share that is set aside for choosing."""
    one = evaluator.of(run_id)
    return one.score.value("familiar" if tuning.by == "familiar" else "held_out") if one else None


def trial_loss(work: str, evaluator: Evaluator) -> float | None:
    return one.score.value("familiar_loss") if (one := evaluator.of(work)) else None


def tried(tuning: Tuning, candidate: Candidate, evaluator: Evaluator) -> Tried | None:
    """None until all its seeds have ended."""
    if not all(map(evaluator.of, (*candidate.trials, *candidate.losses))):
        return None
    losses = [loss for work in candidate.losses if (loss := trial_loss(work, evaluator)) is not None]
    return Tried(
        failed=sum(one.evaluation is None for one in filter(None, map(evaluator.of, candidate.trials))),
        score=round(fmean(trial_score(tuning, run, evaluator) or 0 for run in candidate.trials), _DIGITS),
        familiar_loss=round(fmean(losses), _DIGITS) if len(losses) == len(candidate.trials) else None,
    )


def best(figures: Sequence[Tried]) -> int:
    """The fewest failed runs, then the highest score, then the lowest loss, then the first listed."""
    ranks = [(one.failed, -one.score, math.inf if one.familiar_loss is None else one.familiar_loss) for one in figures]
    return ranks.index(min(ranks))


def rebuilt(tuning: Tuning, evaluator: Evaluator) -> Choice | None:
    """What the trials give now; None if one is missing."""
    figures = [one for candidate in tuning.candidates if (one := tried(tuning, candidate, evaluator))]
    if len(figures) < len(tuning.candidates):
        return None
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return Choice(time=now, tuning=tuning, tried=tuple(figures), chosen=best(figures))


def choose_for(folder: PackFolder) -> None:
    """Record the choices that the pack needs and that are not yet made."""
    pack, store = folder.read(), folder.store()
    evaluator, made = Evaluator(store), read_choices(store, pack.study)
    for tuning in (tuning for tuning in pack.tunings if tuning.id not in made):
        if (choice := rebuilt(tuning, evaluator)) is None:
            missing = (evaluator.problems.get(work, work) for work in tuning.works() if not evaluator.of(work))
            raise HeldoutError(f"No setting can be chosen without the tuning runs' scores: {some(missing, 3)}.")
        add_choice(store, pack.study, choice)
        member = next(one for one in pack.members if one.option and one.option[0] == tuning.id)
        folder.say(f"Chose {words(tuning.candidates[choice.chosen].values)} for {member.arm} on {member.test}.")


if __name__ == "__main__":
    with explained():
        choose_for(PackFolder(Path(sys.argv[1])))
