"""Figures of looped models: score against r, and convergence."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from heldout.analysis.evaluation import marks_of
from heldout.analysis.study import Analysis
from heldout.report.figures import Drawing, add_legend, colour_of, drawn, short
from heldout.report.tables import by_place, main_score
from heldout.specs.measures import Convergence
from heldout.study.runs import Run

_STEPS = {"direction_step": "direction step", "relative_step": "relative step", "kl": "KL between outputs"}
_FLOOR = 1e-16  # float64 can show no smaller step

Arms = dict[str, list[Run]]


def draw_passes(analysis: Analysis, round_: str) -> Iterator[tuple[str, Drawing]]:
    """Each with its test."""
    cells = by_place(run for run, _ in analysis.scored if run.round == round_)
    measures = analysis.study.settings.measures
    for test in dict.fromkeys(test for (_, test, _), runs in cells.items() if runs[0].settings.passes):
        arms = {arm: runs for (_, own, arm), runs in cells.items() if own == test}
        if measures.passes:
            yield test, drawn("passes", partial(_against_r, analysis, test, arms))
        if measures.convergence:
            yield test, drawn("convergence", partial(_convergence, analysis, test, arms))


def _against_r(analysis: Analysis, test: str, arms: Arms) -> Figure:
    first = next(iter(arms.values()))[0]
    benchmarks = (f"{task}.acc" for task in analysis.study.benchmarks)
    scores = [main_score(first), *(score for score in benchmarks if first.locate(score))]
    figure = Figure(figsize=(max(6.4, 2.4 * len(scores)), 3.6), layout="constrained")
    at = sorted({*analysis.study.settings.measures.passes, *(runs[0].settings.passes for runs in arms.values())} - {0})
    for score, axes in zip(scores, figure.subplots(1, len(scores), squeeze=False)[0], strict=True):
        for arm, runs in arms.items():
            _plot_arm(analysis, axes, score, runs, at, colour_of(analysis, arm))
        axes.set(xscale="log", xlabel="r when scored", title=score.replace("held_out", "held-out score"))
        axes.set_xticks(at, map(str, at))
        axes.xaxis.set_minor_locator(NullLocator())
        if score == "perplexity" and axes.get_ylim()[1] > 10 * max(axes.dataLim.y0, 1):
            axes.set_yscale("log")
    marks = marks_of(one.score for runs in arms.values() for run in runs if (one := analysis.of(run)))
    figure.suptitle(short(test) + marks, size=9.5)
    add_legend(figure, analysis, arms, {"does not loop": Line2D([], [], color="#555555", ls="dashed")})
    return figure


def _plot_arm(analysis: Analysis, axes: Axes, score: str, runs: list[Run], at: list[int], colour: str) -> None:
    """A dot for each seed, and a line through their means."""
    loops, means = bool(runs[0].settings.passes), {}
    for r in at:
        found = (analysis.at(run, score, passes=r if loops else None) for run in runs)
        if values := [one[1] for one in found if one and one[1] is not None]:
            means[r] = fmean(values)
            axes.plot([r] * len(values), values, "o" if loops else " ", color=colour, ms=3)
    axes.plot(list(means), list(means.values()), color=colour, lw=1.2, ls="solid" if loops else "dashed")


def _convergence(analysis: Analysis, test: str, arms: Arms) -> Figure:
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    looped = {arm: runs for arm, runs in arms.items() if runs[0].settings.passes}
    for (name, title), axes in zip(_STEPS.items(), figure.subplots(1, len(_STEPS)), strict=True):
        for arm, runs in looped.items():
            made = (pair for run in runs for pair in analysis.measured(run))
            seeds = [one.score.metrics for measure, one in made if isinstance(measure, Convergence)]
            for prefix, dashes in ((name, "solid"), (f"untrained_{name}", "dotted")):
                keys = [key for key in max(seeds, key=len, default={}) if key.partition("@")[0] == prefix]
                means = [max(_FLOOR, fmean(seed[key] for seed in seeds if key in seed)) for key in keys]
                passes = [int(key.partition("@")[2]) for key in keys]
                axes.plot(passes, means, color=colour_of(analysis, arm), ls=dashes, lw=1.2)
        has_points = any(len(line.get_xydata()) for line in axes.lines)
        axes.set(title=title, xlabel="pass", yscale="log" if has_points else "linear")
    figure.suptitle(short(test), size=9.5)
    add_legend(figure, analysis, looped, {"untrained": Line2D([], [], color="#555555", ls="dotted")})
    return figure
