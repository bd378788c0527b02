"""Refuse to judge runs against themselves. It is no part of loading, so that such a study's results still open."""

from collections.abc import Iterator

from heldout.study.axes import shown
from heldout.study.comparisons import Cell, Sample
from heldout.study.loading import Study
from heldout.study.runs import Run


def require_two_sides(study: Study) -> None:
    """Equal settings on other seeds are a control, and are allowed."""
    for name, plan in study.plans.items():
        for one in plan.comparisons:
            theirs = _scores(one.against) if one.against else {}
            for key, cell in _scores(one.arm).items():
                if one.against and key in theirs:
                    message = (
                        f"on {one.test}, {one.arm.label} and {one.against.label} are the same runs at the same "
                        f"settings, so nothing would be compared: {_why(study, cell, theirs[key])}. "
                        "Make them differ, or for a control give each its own seeds."
                    )
                    raise study.document.error(("hypotheses", name), message)


def _scores(sample: Sample) -> dict[tuple[str, ...], Cell]:
    """Each seed's cell, by all that its value is read from."""
    return dict(zip(zip(*filter(None, sample.works()), strict=True), sample.cells, strict=True))


def _why(study: Study, *cells: Cell) -> str:
    places = {(run.round, run.place, run.arm, run.seed): run for run in study.runs if not run.is_trial}
    a, b = (places[cell.round, cell.test, cell.arm, cell.seed] for cell in cells)
    if a.arm == b.arm:
        return "what one side asks for is how the arm is trained and scored anyway"
    causes = dict.fromkeys([*_undone(study, a, b), *_undone(study, b, a)])
    return "; ".join(causes) or "the two arms are written alike"


def _undone(study: Study, run: Run, other: Run) -> Iterator[str]:
    """Why each thing that sets one arm apart in the file does not set its runs apart."""
    line = study.settings.rounds[run.round].runs[run.line]
    own, others = (study.settings.arms[one.arm].given() for one in (run, other))
    for key, value in own.items():
        if key in others and others[key] == value:
            continue
        if over := sorted(one for one in line.overridden() if f"{one}.".startswith(f"{key}.")):
            yield f"round {run.round} sets {over[0]} in its line {run.line + 1}, which overrides the arm's"
        elif "." in key:
            yield f"{run.arm}'s {key}: {shown(value)} is the value that {other.arm} has too, by default or from above"
        else:
            yield f"{run.arm}'s {key} comes to the same as {other.arm}'s, once defaults are filled in"
