"""One row for each run, as the status page, the report and `heldout status` show it."""

import math
from dataclasses import dataclass

from heldout.analysis.pilots import familiar_curve
from heldout.analysis.study import Analysis
from heldout.store.results import CurvePoint
from heldout.store.states import Status, Survey
from heldout.study.axes import words
from heldout.study.runs import Run, work_id


@dataclass(frozen=True)
class RunRow:
    round: str
    test: str
    arm: str
    seed: int
    run_id: str
    state: str
    cause: str
    step: int
    steps: int
    seconds_left: float | None
    where: str
    familiar: float | None
    held_out: float | None
    marks: list[str]
    log: str | None
    curve: list[CurvePoint]
    loss: float | None = None  # of training, at the last point of its curve


def is_live(survey: Survey) -> bool:
    return any(status.state in ("running", "queued") for status in survey.statuses.values())


def run_rows(analysis: Analysis) -> list[RunRow]:
    leaking = {(run.round, run.place, run.arm) for run, one in analysis.scored if one.score.leaked}
    return [_row(analysis, run, (run.round, run.place, run.arm) in leaking) for run in analysis.study.runs]


def _row(analysis: Analysis, run: Run, arm_leaks: bool) -> RunRow:
    status, evaluated = analysis.survey.statuses[run.id], analysis.of(run)
    result, progress, score = status.result, status.progress, evaluated.score if evaluated else None
    is_going = status.state == "running" and progress and progress.step
    is_withheld = run.id in analysis.withheld
    curve = [] if is_withheld else result.curve if result else progress.curve if progress else []
    return RunRow(
        round=run.round,
        test=run.place,
        arm=run.arm,
        seed=run.seed,
        run_id=run.id,
        state=status.state,
        cause=status.cause
        or _measures_left(analysis.survey, run)
        or "its scores are withheld" * is_withheld
        or "another seed of this arm leaks, so its scores are in doubt" * (arm_leaks and result is not None)
        or _stage(run),
        step=result.steps if result else progress.step if progress else 0,
        steps=run.settings.train.steps * run.settings.learner.has_model,
        seconds_left=progress.seconds * (progress.steps / progress.step - 1) if is_going and progress else None,
        where=_where(status),
        familiar=score.familiar if score else None,
        held_out=score.held_out if score else None,
        marks=score.marks if score else [],
        log=str(status.log) if status.log else None,
        curve=familiar_curve(curve) if run.id in analysis.hidden else curve,
        loss=curve[-1].loss if curve and math.isfinite(curve[-1].loss) and status.state != "diverged" else None,
    )


def _stage(run: Run) -> str:
    if run.is_waiting:
        return "waits on a choice"
    return f"{'tuning at' if run.is_trial else 'tuned to'} {words(run.tuned)}" if run.tuning else ""


def _measures_left(survey: Survey, run: Run) -> str:
    if not survey.statuses[run.id].result:
        return ""
    left = ((measure, survey.statuses[work_id(run.id, measure)]) for measure in survey.remaining_measures(run))
    return "; ".join(f"{measure.label} is {one.state}{one.cause and ': '}{one.cause}" for measure, one in left)


def _where(status: Status) -> str:
    place = status.result.provenance[-1] if status.result else status.holder
    if place is None:
        return ""
    parts = (place.node, place.host, place.gpu and f"GPU {place.gpu}", place.job and f"job {place.job}")
    return ", ".join(filter(None, parts))
