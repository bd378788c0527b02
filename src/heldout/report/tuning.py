"""What tuning chose, and how much each arm's score hangs on the setting."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from heldout.analysis.choosing import StoredEvidence
from heldout.analysis.study import Analysis
from heldout.analysis.table import Table
from heldout.report import charts
from heldout.report.charts import Chart, Mark, Panel, Plot
from heldout.report.figures import Drawing, draw
from heldout.report.numerals import number, spread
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
    found = defaultdict(list)
    for test, arm, id_ in dict.fromkeys((r.place, r.arm, r.tuning) for r in trials if r.id not in analysis.withheld):
        tuning = analysis.study.tunings[id_]
        ended = enumerate(
            tuning.tried(candidate, StoredEvidence(analysis.evaluator)) for candidate in tuning.candidates
        )
        if figures := {index: one for index, one in ended if one}:
            found[test].append(_Arm(arm, tuning, figures, analysis.survey.choices.get(id_)))
    return found


def tuning_table(analysis: Analysis, round_: str) -> Table:
    rows, about = [], []
    for test, arm in ((test, arm) for test, arms in _tuned(analysis, round_).items() for arm in arms):
        for index, one in arm.figures.items():
            candidate = arm.tuning.candidates[index]
            seeds = [StoredEvidence(analysis.evaluator).value(run, arm.tuning.metric) or 0 for run in candidate.trials]
            score = spread(seeds, f" [{one.failed} failed]" * bool(one.failed))
            mark = "chosen" + ", at the edge of its grid" * bool(arm.tuning.edges(index)) if index == arm.chosen else ""
            loss = number(one.familiar_loss)
            rows.append((test, arm.name, words(candidate.values), _BY[arm.tuning.by], score, loss, mark))
            about.append([(round_, test, arm.name)])
    columns = ("test", "arm", "setting", "by", "mean (seeds)", "familiar loss", "choice")
    return Table(columns, rows, f"Tuning in round {round_}", keys=3, rows_about=about)


def draw_tuning(analysis: Analysis, round_: str) -> Iterator[tuple[str, Drawing]]:
    """One for each test and tuned key."""
    for test, arms in _tuned(analysis, round_).items():
        by_key = defaultdict(list)
        for arm in arms:
            for key, _ in arm.tuning.candidates[0].values:
                by_key[key].append(arm)
        for key, own in by_key.items():
            yield test, draw(f"tuning {key}", _chart(analysis, round_, test, key, own))


def _at_each_value(arm: _Arm, key: str) -> dict[Shown, int]:
    """The best candidate, where other keys are tuned too."""
    places = defaultdict(list)
    for index in arm.figures:
        places[dict(arm.tuning.candidates[index].values)[key]].append(index)
    return {value: own[best([arm.figures[index] for index in own])] for value, own in places.items()}


def _chart(analysis: Analysis, round_: str, test: str, key: str, arms: list[_Arm]) -> Chart:
    scores = "\nor ".join(dict.fromkeys(_BY[arm.tuning.by] for arm in arms)).replace("the share", "the\nshare")
    x, places = charts.setting_axis(key, [dict(one.values)[key] for arm in arms for one in arm.tuning.candidates])
    panels = []
    for name, label in {"score": scores, "familiar_loss": "familiar loss"}.items():
        marks = []
        for arm in arms:
            points = {i: (places[v], getattr(arm.figures[i], name)) for v, i in _at_each_value(arm, key).items()}
            points = {index: point for index, point in points.items() if point[1] is not None}
            line, colour = sorted(points.values()), charts.colour_of(analysis, arm.name)
            about = [(round_, test, arm.name)]
            marks += [Mark("line", line, colour, about, size=1.3), Mark("dots", line, colour, about)]
            marks += [Mark("rings", [points[arm.chosen]], colour, about)] if arm.chosen in points else []
        y = charts.axis(label, charts.values_of(marks, 1), log_from=float("inf") if name == "score" else 10)
        if name == "score" and set(charts.values_of(marks, 1)) in ({0}, {1}):  # or the axis would pass what can be
            y = charts.share_axis(label)
        panels.append(Panel(charts.title(test), [Plot(x, marks)], y))
    keys = charts.arm_keys(analysis, [(round_, test, arm.name) for arm in arms])
    return Chart(panels, [*keys, ("chosen", Mark("rings"))])
