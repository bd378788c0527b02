"""Score against each axis of `vary`, and against what the axis costs: parameters, FLOPs and state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, NullLocator

from heldout.analysis.evaluation import Score, marks_of
from heldout.analysis.study import Analysis
from heldout.report.figures import Drawing, add_legend, colour_of, drawn, short
from heldout.report.tables import by_place
from heldout.study.axes import Point, Shown, words
from heldout.study.runs import Run
from heldout.study.sizes import state_size

DASHES = ("solid", "dashed", "dotted", "dashdot")

Seeds = list[tuple[Run, Score]]
Lines = dict[tuple[str, Point], list[Seeds]]  # by arm and the values of the other axes

_SIZES: dict[str, Callable[[Seeds], float | None]] = {
    "parameters": lambda seeds: max((score.effort[0] for _, score in seeds if score.effort), default=None),
    "training FLOPs": lambda seeds: max((score.effort[2] for _, score in seeds if score.effort), default=None),
    "state size": lambda seeds: state_size(seeds[0][0].settings),
}


def draw_axes(analysis: Analysis, round_: str) -> Iterator[tuple[str, Drawing]]:
    """One for each test and axis. An arm that leaks is left out."""
    figures: dict[tuple[str, str], Lines] = defaultdict(lambda: defaultdict(list))
    for runs in by_place(run for run, _ in analysis.scored if run.round == round_).values():
        seeds, cell = [(run, one.score) for run in runs if (one := analysis.of(run))], runs[0].cell
        for key, _ in () if any(score.leaked for _, score in seeds) else cell:
            figures[runs[0].test, key][runs[0].arm, tuple(pair for pair in cell if pair[0] != key)].append(seeds)
    for (test, key), lines in figures.items():
        if any(len(line) > 1 for line in lines.values()):
            yield test, drawn(f"against {key}", partial(_figure, analysis, test, key, lines))


def lay_out(axes: Axes, key: str, values: Sequence[Shown]) -> dict[Shown, float]:
    """Where each value lies. Numbers keep their distances, on a log scale if they are positive and far apart."""
    numbers = sorted({value for value in values if not isinstance(value, str)})
    places: dict[Shown, float] = {value: index for index, value in enumerate(dict.fromkeys(values))}
    if len(numbers) == len(places):
        places = {value: value for value in numbers}
        axes.set_xscale("log" if 0 < 4 * numbers[0] <= numbers[-1] else "linear")
    axes.set_xticks(list(places.values()), [short(str(value)) for value in places], rotation=45 * (len(places) > 4))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(short(key))
    return places


def _figure(analysis: Analysis, test: str, key: str, lines: Lines) -> Figure:
    every = [one for line in lines.values() for seeds in line for one in seeds]
    data, is_pilot = every[0][0].settings.data, all(run.id in analysis.hidden for run, _ in every)
    names = ("familiar", "familiar_labels") if is_pilot else (data.main_score, "held_out_labels")
    scores = names[: 1 + data.has_labels]
    sizes = {name: of for name, of in _SIZES.items() if any(of(seeds) for line in lines.values() for seeds in line)}
    figure = Figure(figsize=(max(6.4, 2.4 * (1 + len(sizes))), 0.8 + 2.1 * len(scores)), layout="constrained")
    dashes = dict(zip(dict.fromkeys(others for _, others in lines), cycle(DASHES)))
    grid = figure.subplots(len(scores), 1 + len(sizes), sharey="row", squeeze=False)
    for score, row in zip(scores, grid, strict=True):
        places = lay_out(row[0], key, [dict(run.cell)[key] for run, _ in every])
        for (arm, others), line in lines.items():
            xs = [[places[dict(seeds[0][0].cell)[key]] for seeds in line], *(map(of, line) for of in sizes.values())]
            for axes, own in zip(row, xs, strict=True):
                _plot(axes, list(zip(own, line, strict=True)), score, colour_of(analysis, arm), dashes[others])
        row[0].set_ylabel(score.replace("held_out", "held-out").replace("_", " "))
        for axes, name in zip(row[1:], sizes, strict=True):
            axes.set(xlabel=name, xscale="log" if axes.dataLim.x1 >= 20 * axes.dataLim.x0 > 0 else "linear")
            axes.xaxis.set_minor_formatter(NullFormatter())
            if axes.get_xscale() == "linear":
                axes.locator_params(axis="x", nbins=3)
    figure.suptitle(short(test) + marks_of(score for _, score in every), size=9.5)
    keys = {short(words(others)): Line2D([], [], color="#555555", ls=ls) for others, ls in dashes.items() if others}
    add_legend(figure, analysis, dict.fromkeys(arm for arm, _ in lines), keys)
    return figure


def _plot(axes: Axes, points: list[tuple[float | None, Seeds]], name: str, colour: str, dashes: str) -> None:
    """A dot for each seed, and a line through the means of the cells in which every seed has that score."""
    means = []
    for x, seeds in points:
        values = [value for _, score in seeds if (value := score.value(name)) is not None]
        if x is not None and values:
            axes.plot([x] * len(values), values, "o", color=colour, ms=3, alpha=0.5, mew=0)
            means += [(x, fmean(values))] * (len(values) == len(seeds))
    axes.plot([x for x, _ in sorted(means)], [y for _, y in sorted(means)], color=colour, ls=dashes, lw=1.5)
