"""What tuning chose, and how much each arm's score hangs on the setting."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from heldout.analysis.choosing import best, trial_score, tried
from heldout.analysis.study import Analysis
from heldout.analysis.table import Table
from heldout.report.axis_figures import lay_out
from heldout.report.figures import Drawing, add_legend, colour_of, drawn, short
from heldout.report.sentences import mean_and_seeds, number
from heldout.store.choices import Tried
from heldout.study.axes import Shown, words
from heldout.study.tuning import Tuning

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
        ended = enumerate(tried(tuning, candidate, analysis.evaluator) for candidate in tuning.candidates)
        if figures := {index: one for index, one in ended if one}:
            found[test].append(_Arm(arm, tuning, figures, analysis.survey.choices.get(id_)))
    return found


def tuning_table(analysis: Analysis, round_: str) -> Table:
    rows = []
    for test, arm in ((test, arm) for test, arms in _tuned(analysis, round_).items() for arm in arms):
        for index, one in arm.figures.items():
            candidate = arm.tuning.candidates[index]
            seeds = [trial_score(arm.tuning, run, analysis.evaluator) for run in candidate.trials]
            score = mean_and_seeds(one.score, seeds, len(seeds)) + f" [{one.failed} failed]" * bool(one.failed)
            mark = "chosen" + ", at the edge of its grid" * bool(arm.tuning.edges(index)) if index == arm.chosen else ""
            loss = number(one.familiar_loss, ".3g")
            rows.append((test, arm.name, words(candidate.values), _BY[arm.tuning.by], score, loss, mark))
    return Table(("test", "arm", "setting", "by", "mean (seeds)", "familiar loss", "choice"), rows, "Tuning")


def draw_tuning(analysis: Analysis, round_: str) -> Iterator[tuple[str, Drawing]]:
    """One for each test and tuned key."""
    for test, arms in _tuned(analysis, round_).items():
        by_key = defaultdict(list)
        for arm in arms:
            for key, _ in arm.tuning.candidates[0].values:
                by_key[key].append(arm)
        for key, own in by_key.items():
            yield test, drawn(f"tuning {key}", partial(_figure, analysis, test, key, own))


def _at_each_value(arm: _Arm, key: str) -> dict[Shown, int]:
    """The best candidate, where other keys are tuned too."""
    places = defaultdict(list)
    for index in arm.figures:
        places[dict(arm.tuning.candidates[index].values)[key]].append(index)
    return {value: own[best([arm.figures[index] for index in own])] for value, own in places.items()}


def _figure(analysis: Analysis, test: str, key: str, arms: list[_Arm]) -> Figure:
    figure = Figure(figsize=(6.4, 3.0), layout="constrained")
    titles = {"score": " or ".join(dict.fromkeys(_BY[arm.tuning.by] for arm in arms)), "familiar_loss": "familiar loss"}
    for (name, title), axes in zip(titles.items(), figure.subplots(1, 2), strict=True):
        places = lay_out(axes, key, [dict(one.values)[key] for arm in arms for one in arm.tuning.candidates])
        for arm in arms:
            points = {i: (places[v], getattr(arm.figures[i], name)) for v, i in _at_each_value(arm, key).items()}
            points = {index: point for index, point in points.items() if point[1] is not None}
            line, colour = sorted(points.values()), colour_of(analysis, arm.name)
            axes.plot([x for x, _ in line], [y for _, y in line], "o-", color=colour, ms=3, lw=1.5)
            if arm.chosen in points:
                axes.plot(*points[arm.chosen], "o", mfc="none", mec=colour, ms=10)
        is_wide = name != "score" and axes.dataLim.y1 > 10 * axes.dataLim.y0 > 0
        axes.set(ylabel=title, yscale="log" if is_wide else "linear")
    figure.suptitle(short(test), size=9.5)
    keys = {"chosen": Line2D([], [], marker="o", ls="", mfc="none", mec="#555555", ms=10)}
    add_legend(figure, analysis, dict.fromkeys(arm.name for arm in arms), keys)
    return figure
