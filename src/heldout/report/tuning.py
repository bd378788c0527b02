"""What tuning chose, and how much each arm's score hangs on the setting."""

from collections import defaultdict
from dataclasses import dataclass

from heldout.analysis.choosing import StoredEvidence
from heldout.analysis.study import Analysis
from heldout.report.cells import Number, Spread, Table
from heldout.report.drawing import Chart, Key
from heldout.report.figures import Charts, arm_number, setting_scale, with_arms
from heldout.report.plots import Line, Panel, Scale, mark
from heldout.study.axes import Shown, words
from heldout.study.decisions.tuning import Tried, Tuning, best

_BY = {"familiar": "familiar score", "held_out_share": "score on the share set aside"}


@dataclass(frozen=True)
class _Arm:
    name: str
    tuning: Tuning
    figures: dict[int, Tried]  # of the candidates whose seeds have all ended
    chosen: int | None


def _tuned(analysis: Analysis, round_: str) -> dict[str, list[_Arm]]:
    """By test."""
    trials = (run for run in analysis.study.runs if run.is_trial and run.round == round_)
    found, evidence = defaultdict(list), StoredEvidence(analysis.evaluator)
    for test, arm, id_ in dict.fromkeys((r.place, r.arm, r.tuning) for r in trials if r.id not in analysis.withheld):
        tuning = analysis.study.tunings[id_]
        ended = enumerate(tuning.tried(candidate, evidence) for candidate in tuning.candidates)
        if figures := {index: one for index, one in ended if one}:
            found[test].append(_Arm(arm, tuning, figures, analysis.study.choices.get(id_)))
    return found


def tuning_table(analysis: Analysis, round_: str) -> Table:
    rows, about = [], []
    for test, arm in ((test, arm) for test, arms in _tuned(analysis, round_).items() for arm in arms):
        for index, one in arm.figures.items():
            candidate = arm.tuning.candidates[index]
            seeds = [StoredEvidence(analysis.evaluator).value(run, arm.tuning.metric) or 0 for run in candidate.trials]
            score, choice = Spread(seeds, f" [{one.failed} failed]" if one.failed else ""), ""
            if index == arm.chosen:
                choice = "chosen, at the edge of its grid" if arm.tuning.edges(index) else "chosen"
            loss = Number(one.familiar_loss)
            rows.append((test, arm.name, words(candidate.values), _BY[arm.tuning.by], score, loss, choice))
            about.append([(round_, test, arm.name)])
    columns = ("test", "arm", "setting", "by", "mean (seeds)", "familiar loss", "choice")
    return Table(columns, rows, f"Tuning in round {round_}", keys=3, rows_about=about)


def tuning_charts(analysis: Analysis, round_: str) -> Charts:
    """One for each test and tuned key."""
    for test, arms in _tuned(analysis, round_).items():
        by_key = defaultdict(list)
        for arm in arms:
            for key, _ in arm.tuning.candidates[0].values:
                by_key[key].append(arm)
        for key, tuned in by_key.items():
            yield f"tuning {key}", test, _chart(analysis, round_, test, key, tuned)


def _at_each_value(arm: _Arm, key: str) -> dict[Shown, int]:
    """The best candidate, where other keys are tuned too."""
    places = defaultdict(list)
    for index in arm.figures:
        places[dict(arm.tuning.candidates[index].values)[key]].append(index)
    return {value: own[best([arm.figures[index] for index in own])] for value, own in places.items()}


def _chart(analysis: Analysis, round_: str, test: str, key: str, arms: list[_Arm]) -> Chart:
    scores = "\nor ".join(dict.fromkeys(_BY[arm.tuning.by] for arm in arms)).replace("the share", "the\nshare")
    x, places = setting_scale(key, [dict(option.values)[key] for arm in arms for option in arm.tuning.candidates])
    panels = []
    for name, y in {"score": Scale(scores), "familiar_loss": Scale("familiar loss", log_from=10)}.items():
        lines = []
        for arm in arms:
            at_each = _at_each_value(arm, key).items()
            values = {index: (places[value], getattr(arm.figures[index], name)) for value, index in at_each}
            if known := {index: point for index, point in values.items() if point[1] is not None}:
                points, about = [(at, [value]) for at, value in known.values()], [(round_, test, arm.name)]
                ring = None if arm.chosen is None else known.get(arm.chosen)
                lines.append(Line(arm_number(analysis, arm.name), points, about, ring=ring))
        if name == "score" and {seeds[0] for line in lines for _, seeds in line.points} in ({0}, {1}):
            y = Scale(scores, is_share=True)  # or the axis would pass what can be
        panels.append(Panel(test, x, y, lines))
    return with_arms(panels, Key("chosen", mark("ring")))
