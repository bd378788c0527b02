"""The report's figures. An arm has the same colour and marker in all of them."""

import io
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from heldout.analysis.evaluation import Evaluated, marks_of
from heldout.analysis.study import Analysis
from heldout.report.tables import by_place, tests_and_arms
from heldout.study.measures import SHARES, is_lower_better

# Paul Tol's muted scheme, which is safe for colour-blind readers, then black, grey and brown.
COLOURS = (
    *("#332288", "#CC6677", "#117733", "#88CCEE", "#882255", "#DDCC77"),
    *("#44AA99", "#AA4499", "#999933", "#000000", "#888888", "#663333"),
)
_MARKERS = "osD^vPX"
_COLUMNS, _MOST_PANELS = 4, 12
_STYLE: Any = {
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Drawing:
    kind: str
    files: dict[str, bytes]  # by ending


@dataclass(frozen=True)
class _Sheet:
    """Some of one round's tests, with the finished seeds of each arm."""

    tests: list[str]
    arms: list[str]
    seeds: dict[tuple[str, str], list[Evaluated]]
    analysis: Analysis

    def panels(self, height: float, margin: float) -> tuple[Figure, list[tuple[str, Axes]]]:
        columns = min(_COLUMNS, len(self.tests))
        rows = math.ceil(len(self.tests) / columns)
        figure = Figure(figsize=(max(6.4, margin + 2.5 * columns), 0.8 + height * rows), layout="constrained")
        grid = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
        for spare in grid[len(self.tests) :]:
            spare.remove()
        for test, axes in zip(self.tests, grid, strict=False):
            marks = marks_of(one.score for arm in self.arms for one in self.seeds.get((test, arm), ()))
            axes.set_title(short(test) + marks.replace(" [", "\n["))
        return figure, list(zip(self.tests, grid, strict=False))


def draw_round(analysis: Analysis, round_: str) -> Iterator[Drawing]:
    cells = by_place(run for run, _ in analysis.scored if run.round == round_)
    tests, arms = tests_and_arms(analysis, cells)
    seeds = {(test, arm): list(filter(None, map(analysis.of, runs))) for (_, test, arm), runs in cells.items()}
    for begin in range(0, len(tests), _MOST_PANELS):
        sheet = _Sheet(tests[begin : begin + _MOST_PANELS], arms, seeds, analysis)
        for kind, draw in (("scores", _scores), ("curves", _curves), ("loss", _losses)):
            yield drawn(kind, partial(draw, sheet))


def _scores(sheet: _Sheet) -> Figure:
    """Exact match from 0 to 1; on text, perplexity over its own range."""
    figure, panels = sheet.panels(height=0.6 + 0.3 * len(sheet.arms), margin=1.2)
    for test, axes in panels:
        main = sheet.analysis.study.tests[test].main_score
        for row, arm in enumerate(sheet.arms):
            scores = [one.score for one in sheet.seeds.get((test, arm), ())]
            if values := [v for score in scores if (v := score.value(main)) is not None]:
                colour = colour_of(sheet.analysis, arm)
                heights = row + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]  # equal scores stay apart
                marker = _MARKERS[list(sheet.analysis.study.settings.arms).index(arm) % len(_MARKERS)]
                axes.plot(values, heights, marker, color=colour, ms=5, mec="#333333", mew=0.3, gid="seeds")
            if values and len(values) == len(scores):  # a diverged run has no perplexity, and its arm then no mean
                axes.plot([fmean(values)] * 2, [row - 0.36, row + 0.36], color="black", lw=1.1, zorder=1.5)
            if main in SHARES and (familiar := [score.familiar for score in scores if score.familiar is not None]):
                axes.plot(fmean(familiar), row, "o", mfc="none", mec="#777777", ms=10, zorder=1.4)
        shares = {"xlim": (-0.06, 1.06), "xticks": (0, 0.5, 1), "xlabel": "exact match"}
        others = {"xlabel": main + " (lower is better)" * is_lower_better(main)}
        axes.set(ylim=(len(sheet.arms) - 0.5, -0.5), **(shares if main in SHARES else others))
        axes.set_yticks(range(len(sheet.arms)), [short(arm) for arm in sheet.arms])
        axes.grid(axis="y", color="#EEEEEE")
        axes.set_axisbelow(True)
    keys = {
        "held-out, one seed": Line2D([], [], marker="o", ls="", color="#555555", ms=5),
        "held-out mean": Line2D([], [], marker="|", ls="", color="black", ms=12),
        "familiar mean": Line2D([], [], marker="o", ls="", mfc="none", mec="#777777", ms=10),
    }
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _curves(sheet: _Sheet) -> Figure:
    figure, panels = sheet.panels(height=2.1, margin=1.2)
    for test, axes in panels:
        for arm in sheet.arms:
            curves = [one.result.curve for one in sheet.seeds.get((test, arm), ()) if one.result.curve]
            colour = colour_of(sheet.analysis, arm)
            for score, dashes in (("familiar", "dotted"), ("held_out", "solid")):
                lines = [np.array([(p.step, getattr(p, score)) for p in curve], float) for curve in curves]
                axes.add_collection(LineCollection(lines, colors=colour, linestyles=dashes, linewidths=1))
        last = max(one.result.steps for arm in sheet.arms for one in sheet.seeds.get((test, arm), ()))
        axes.set(xlim=(0, max(last, 1)), ylim=(-0.03, 1.03), yticks=(0, 0.5, 1), xlabel="step")
        axes.locator_params(axis="x", nbins=4, integer=True)
    keys = {
        name: Line2D([], [], color="#555555", ls=dashes)
        for name, dashes in (("held-out", "solid"), ("familiar", "dotted"))
    }
    add_legend(figure, sheet.analysis, sheet.arms, keys)
    figure.supylabel("share right", size=9)
    return figure


def _losses(sheet: _Sheet) -> Figure:
    figure, panels = sheet.panels(height=2.1, margin=1.2)
    for test, axes in panels:
        for arm in sheet.arms:
            for curve in (one.result.curve for one in sheet.seeds.get((test, arm), ()) if one.result.curve):
                steps, losses = [point.step for point in curve], [point.loss for point in curve]
                axes.plot(steps, losses, "." * (len(curve) == 1) or "-", color=colour_of(sheet.analysis, arm), lw=1)
        axes.set(xlabel="step")
        axes.locator_params(axis="x", nbins=4, integer=True)
    add_legend(figure, sheet.analysis, sheet.arms, {})
    figure.supylabel("training loss", size=9)
    return figure


def add_legend(figure: Figure, analysis: Analysis, arms: Collection[str], keys: dict[str, Line2D]) -> None:
    handles = [*(Line2D([], [], color=colour_of(analysis, arm), lw=3) for arm in arms), *keys.values()]
    labels = [*map(short, arms), *keys]
    columns = max(1, int(figure.get_figwidth() / (0.65 + 0.08 * max(map(len, labels)))))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // columns))
    legend = figure.legend(handles, ["x"] * len(labels), loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # given directly, a label that starts with _ may be dropped


def colour_of(analysis: Analysis, arm: str) -> str:
    return COLOURS[list(analysis.study.settings.arms).index(arm) % len(COLOURS)]


def drawn(kind: str, draw: Callable[[], Figure]) -> Drawing:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return Drawing(kind, _saved(draw()))


def short(label: str) -> str:
    """Each value of `vary` has a line to itself, and a $ stays a dollar sign."""
    name, _, cell = label.removesuffix("]").partition(" [")
    lines = [name, *cell.split(", ")] if "=" in cell else [label]
    return "\n".join(one if len(one) <= 28 else f"{one[:14]}…{one[-13:]}" for one in lines).replace("$", r"\$")


def _saved(figure: Figure) -> dict[str, bytes]:
    files = {}
    for ending, metadata in (("png", {"Software": None}), ("pdf", {"CreationDate": None})):
        figure.savefig(content := io.BytesIO(), format=ending, dpi=150, metadata=metadata)
        figure.set_layout_engine("none")  # it is laid out once
        files[ending] = content.getvalue()
    return files
