"""The two plots, on matplotlib's axes: `strips` has a row of seeds for each arm, and `lines` has y against x."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from heldout.analysis.table import About
from heldout.report.lettering import wrapped
from heldout.report.numerals import size

# Paul Tol's muted scheme, which is safe for colour-blind readers, then black, grey and brown.
COLOURS = (
    *("#332288", "#CC6677", "#117733", "#88CCEE", "#882255", "#DDCC77"),
    *("#44AA99", "#AA4499", "#999933", "#000000", "#888888", "#663333"),
)
DASHES = ("solid", "dashed", "dotted", "dashdot")
_SHAPES = "osD^v"
_LOOKS: dict[str, dict[str, Any]] = {
    "dots": {"ls": "", "marker": "o", "ms": 3.5, "mec": "#333333", "mew": 0.2},
    "ring": {"ls": "", "marker": "o", "ms": 8, "mfc": "none", "mew": 0.7},
    "mean": {"ls": "", "marker": "|", "ms": 11, "mew": 1.1, "color": "black"},
    "line": {"lw": 1.2, "solid_capstyle": "butt"},
    "rule": {"lw": 0.7},
    "band": {"lw": 7, "color": "#E8E8E8", "solid_capstyle": "butt"},
}


@dataclass(frozen=True)
class Scale:
    label: str
    is_share: bool = False  # it runs from 0 to 1
    log_from: float = math.inf  # it is logarithmic if the greatest value is this many times the least
    is_whole: bool = False
    includes: Sequence[float] = ()
    ticks: Mapping[float, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Strip:
    label: str
    arm: int  # its place in the study file, which gives its colour and shape
    seeds: Sequence[float]  # NaN for one with no value. The others then have no mean, which would flatter the arm
    about: About = ()
    ring: float = math.nan
    difference: float | None = None
    interval: Sequence[float] = ()


@dataclass(frozen=True)
class Line:
    arm: int
    points: Sequence[tuple[float, Sequence[float]]]  # each x with its seeds, as a strip has them
    about: About = ()
    dashes: str = "solid"
    has_dots: bool = True
    ring: tuple[float, float] | None = None


@dataclass(frozen=True)
class Panel:
    """Lines if it has `y`, or else strips, with a second plot of their differences if it has that scale."""

    title: str
    x: Scale
    y: Scale | None = None
    lines: Sequence[Line] = ()
    band: tuple[float, float] | None = None
    strips: Sequence[Strip] = ()
    rules: Mapping[str, float] = field(default_factory=dict)  # by their dashes
    difference: Scale | None = None

    @property
    def about(self) -> About:
        return [place for marks in (self.lines, self.strips) for mark in marks for place in mark.about]


Tags = list[tuple[Artist, str, About]]  # each artist that the page must know: its class, and what it is shown for


def mark(kind: str, xs: Iterable[float] = (), ys: Iterable[float] = (), arm: int | None = None, **look: Any) -> Line2D:
    colour = "#555555" if arm is None else COLOURS[arm % len(COLOURS)]
    look = {"color": colour, "clip_on": False, **_LOOKS[kind], **look}
    return Line2D(list(xs), list(ys), **look)


def _add(axes: Axes, about: About, kind: str, xs: Sequence[float], ys: Sequence[float], **look: Any) -> Tags:
    points = [(x, y) for x, y in zip(xs, ys, strict=True) if math.isfinite(x) and math.isfinite(y)]
    if not points:
        return []
    xs, ys = zip(*points, strict=True)
    return [(axes.add_line(mark(kind, xs, ys, **look)), kind, about)]


def lines(panel: Panel, y: Scale, axes: Axes) -> Tags:
    """A dot for each seed, and a line through their means."""
    tags: Tags = []
    if panel.band:
        axes.axvspan(*panel.band, color=_LOOKS["band"]["color"], lw=0, clip_on=False)
    for line in panel.lines:
        xs, means = zip(*sorted((x, fmean(seeds)) for x, seeds in line.points), strict=True)
        tags += _add(axes, line.about, "line", xs, means, arm=line.arm, ls=line.dashes)
        if line.has_dots or len(xs) == 1:
            xs, ys = zip(*((x, value) for x, seeds in line.points for value in seeds), strict=True)
            tags += _add(axes, line.about, "dots", xs, ys, arm=line.arm, ms=2.5)
        if line.ring:
            tags += _add(axes, line.about, "ring", line.ring[:1], line.ring[1:], arm=line.arm)
    _scale(axes, "x", panel.x)
    _scale(axes, "y", y)
    return tags


def strips(panel: Panel, axes: Axes, beside: Axes | None = None) -> Tags:
    """Seeds lie at different heights, so that equal scores stay apart."""
    tags: Tags = []
    margin = axes.get_yaxis_transform() + ScaledTranslation(-4 / 72, 0, axes.figure.dpi_scale_trans)
    for row, strip in enumerate(panel.strips):
        label = wrapped(strip.label, 78 if beside else 110)  # which leaves room for the plots in a column
        tags.append((axes.text(0, row, label, ha="right", va="center", transform=margin), "row", strip.about))
        heights = [row + 0.7 * ((seed + 1) / (len(strip.seeds) + 1) - 0.5) for seed in range(len(strip.seeds))]
        shape = _SHAPES[strip.arm % len(_SHAPES)]
        tags += _add(axes, strip.about, "ring", [strip.ring], [row])
        tags += _add(axes, strip.about, "mean", [fmean(strip.seeds or [math.nan])], [row])
        tags += _add(axes, strip.about, "dots", strip.seeds, heights, arm=strip.arm, marker=shape)
        if beside and strip.difference is not None:
            tags += _add(beside, strip.about, "line", strip.interval, [row] * len(strip.interval), arm=strip.arm)
            tags += _add(beside, strip.about, "mean", [strip.difference], [row])
    rows = range(len(panel.strips))
    for plot, scale, rules in ((axes, panel.x, panel.rules), (beside, panel.difference, {"solid": 0.0})):
        if plot and scale:
            for dashes, x in rules.items():
                tags += _add(plot, (), "rule", [x, x], [-0.5, len(rows) - 0.5], ls=dashes, zorder=1)
            _scale(plot, "x", scale)
            plot.hlines(rows, *plot.get_xlim(), color="#EEEEEE", lw=0.6, zorder=0, clip_on=False)
            plot.set_ylim(len(rows) - 0.5, -0.5)
            plot.yaxis.set_visible(False)
    return tags


def _scale(axes: Axes, name: str, scale: Scale) -> None:
    """The ticks are fixed here, because the layout must know how much room their labels take."""
    axis, extent = (axes.xaxis, axes.dataLim.intervalx) if name == "x" else (axes.yaxis, axes.dataLim.intervaly)
    ticks = {0: "0", 0.5: "0.5", 1: "1"} if scale.is_share else scale.ticks
    values = [float(value) for value in (*extent, *scale.includes, *ticks) if math.isfinite(value)] or [0, 1]
    low, high = min(values), max(values)
    locator: LogLocator | MaxNLocator = MaxNLocator(4, steps=[1, 2, 5, 10], integer=scale.is_whole)
    if low > 0 and high >= scale.log_from * low:
        axes.set(**{f"{name}scale": "log"})
        axis.set_minor_locator(NullLocator())
        locator = LogLocator(subs=(1,) if high > 100 * low else (1, 3), numticks=6)
        margin = math.exp(0.05 * (math.log(high) - math.log(low)))
        low, high = low / margin, min(high * margin, 1e308)
    else:
        high = 1 if low == high == 0 else high
        margin = abs(low) / 10 if math.isclose(low, high) else (high - low) / 20
        low, high = low - margin, high + margin
    ticks = ticks or {tick: _tick(tick) for tick in locator.tick_values(low, high) if low <= tick <= high}
    axis.set_ticks(list(ticks), list(ticks.values()))
    axes.set(**{f"{name}lim": (low, high)})
    axis.set_label_text(scale.label)


def _tick(value: float) -> str:
    if value >= 1000 and math.isclose(float(f"{value:.3g}"), value):
        return size(value)
    return f"{value + 0.0:.6g}".replace("-", "\N{MINUS SIGN}")
