"""A chart's panels, laid out as files for a paper and as SVG for the page. Lengths are in points.

The margins come from the sizes of the labels, since matplotlib's own layout takes longer than all the drawing.
"""

import gc
import io
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from multiprocessing import get_context, parent_process
from multiprocessing.connection import wait
from threading import Thread
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from heldout.report.cells import About
from heldout.report.lettering import TYPE, font_for, height_of, width_of, wrapped
from heldout.report.plots import Panel, Tags, lines, strips, write

WIDTHS = {"page": 396, "column": 234}  # 5.5 and 3.25 inches
_TALLEST, _PLOT_HEIGHT, _LEAST_HEIGHT, _LEAST_WIDTH, _TWIN_WIDTH, _GAP = 540, 88, 44, 105, 74, 12
_MOST_WORKERS = 4
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": TYPE,
    "axes.titley": 1,  # or each drawing measures the ticks, to place a title
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "heldout",
}


class Key(NamedTuple):
    label: str
    mark: Line2D
    about: About = ()


@dataclass(frozen=True)
class Chart:
    panels: Sequence[Panel]
    legend: Sequence[Key] = ()


@dataclass(frozen=True)
class Drawing:
    files: dict[str, bytes]  # by ending
    svgs: list[tuple[str, About]]  # each panel and then the legend, so that the page can wrap and hide them


def draw_all(charts: Sequence[Chart], numbered: Callable[[About], str] | None) -> list[Drawing]:
    """Drawing is most of a report's time, so it is shared among a few processes where forking is safe."""
    workers = min(len(charts), len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1
    if workers < 2:
        return [draw(chart, numbered) for chart in charts]
    font_for("")  # once for all, and in a folder that this process removes
    with ProcessPoolExecutor(workers, get_context("fork"), _start_worker) as pool:
        return list(pool.map(draw, charts, repeat(numbered)))


def _start_worker() -> None:
    """It ends with its parent, which alone answers Ctrl-C."""
    gc.freeze()
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent := parent_process():
        Thread(target=lambda: wait([parent.sentinel]) and os._exit(1), daemon=True).start()


def draw(chart: Chart, numbered: Callable[[About], str] | None = None) -> Drawing:
    """png and pdf hold it all at page width, and column.pdf at column width.

    What is too tall for a page also comes in parts, as page.part-1.pdf, column.part-1.pdf and so forth.
    There is SVG only with `numbered`, which gives an element's `data-about`.
    """
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(), np.errstate(over="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sheet = _Sheet(chart)
        sheet.show(sheet.rows(WIDTHS["page"]), WIDTHS["page"])
        files = {"png": sheet.saved("png"), "pdf": sheet.saved("pdf")}
        for name, width in WIDTHS.items():
            parts = list(sheet.parts(width))
            for number, rows in enumerate(parts, 1):
                if len(parts) > 1 or name != "page":
                    sheet.show(rows, width)
                    files[f"{name}.part-{number}.pdf" if len(parts) > 1 else f"{name}.pdf"] = sheet.saved("pdf")
        return Drawing(files, list(sheet.svgs(numbered)) if numbered else [])


class _Plots:
    """A panel on its axes, with the room that it needs."""

    def __init__(self, figure: Figure, panel: Panel) -> None:
        self.axes = [figure.add_axes((0, 0, 1, 1), fc="none") for _ in range(2 if panel.difference else 1)]
        for axes in self.axes:
            axes.xaxis.set_visible(False)
            axes.yaxis.set_visible(False)
        first, self.about = self.axes[0], panel.about
        self.tags = lines(panel, panel.y, first) if panel.y else strips(panel, *self.axes)
        self.title = write(first, wrapped(panel.title), (0.5, 1), first.transAxes, (0, 3), ha="center", va="bottom")
        self.tags.append((self.title, "title", ()))
        self.below_axis = {artist for artist, kind, _ in self.tags if kind in ("xtick", "xlabel")}
        names = self._words("row", "ytick")
        self.left = 8 + max(map(width_of, names), default=0) + height_of(*self._words("ylabel"))
        self.above = height_of(self.title.get_text()) + 5
        self.body = _PLOT_HEIGHT if panel.y else max(_LEAST_HEIGHT, len(names) * (height_of(*names) + 3))
        self.below = 12 + height_of(*self._words("xtick")) + height_of(*self._words("xlabel"))

    def _words(self, *kinds: str) -> list[str]:
        return [text.get_text() for text, kind, _ in self.tags if kind in kinds and isinstance(text, Text)]

    def place(self, left: float, top: float, room: float, size: Sequence[float]) -> None:
        each = (room + 2) / len(self.axes)
        width = each - _GAP
        self.title.set_x(min(room / 2, room - width_of(self.title.get_text()) / 2 - 2) / width)
        for index, axes in enumerate(self.axes):
            box = (left + index * each) / size[0], (top - self.body) / size[1], width / size[0], self.body / size[1]
            axes.set_position(box)
            axes.set_visible(True)
            *ticks, label = (text for text in axes.texts if text in self.below_axis)
            label.set_x(min(0.5, 1 + (8 - width_of(label.get_text()) / 2) / width))
            _thin_out(axes, ticks, width)


def _thin_out(axes: Axes, labels: Sequence[Text], width: float) -> None:
    """A label that would touch the one before, or pass the panel's edge, is left out."""
    free, shares = -math.inf, axes.transScale + axes.transLimits
    for label in labels:
        x, half = width * shares.transform((label.get_position()[0], 1))[0], width_of(label.get_text()) / 2
        label.set_visible(free <= x - half and x + half <= width + _GAP - 2)
        if label.get_visible():
            free = x + half + 3


_Rows = Sequence[Sequence[_Plots]]


def _height(rows: _Rows) -> float:
    return sum(max(plots.above for plots in row) + max(plots.body + plots.below for plots in row) for row in rows)


class _Sheet:
    """One figure serves for every file, because axes are slow to make and quick to move."""

    def __init__(self, chart: Chart) -> None:
        self.figure = Figure(dpi=72)
        self.panels = [_Plots(self.figure, panel) for panel in chart.panels]
        self.keys = [key._replace(label=wrapped(key.label)) for key in chart.legend]
        self.left = max(plots.left for plots in self.panels)
        self.least = self.left + 8 + max(_LEAST_WIDTH, *(_TWIN_WIDTH * len(plots.axes) for plots in self.panels))
        texts = [text for axes in self.figure.axes for text in axes.texts]
        self.font = font_for("".join([*(text.get_text() for text in texts), *(key.label for key in self.keys)]))
        for text in texts:
            text.set_fontproperties(self.font)

    def rows(self, width: float) -> _Rows:
        across = max(1, int(width / self.least))
        return [self.panels[first : first + across] for first in range(0, len(self.panels), across)]

    def parts(self, width: float) -> Iterator[_Rows]:
        part: list[Sequence[_Plots]] = []
        for row in self.rows(width):
            if part and _height([*part, row]) + self._legend_shape(width)[1] > _TALLEST:
                yield part
                part = []
            part.append(row)
        yield part

    def _legend_shape(self, width: float) -> tuple[int, float]:
        """As many columns as fit, and its height. matplotlib fills one column after another."""
        labels = [key.label for key in self.keys]
        for count in range(len(labels), 0, -1):
            columns = np.array_split(labels, count)
            if count == 1 or sum(max(map(width_of, column)) + 25 for column in columns) - 5 <= width:
                return count, 4 + max(sum(height_of(label) + 3 for label in column) for column in columns)
        return 0, 0

    def show(self, rows: _Rows, width: float, has_legend: bool = True) -> Tags:
        """Returns the legend's tags."""
        columns, legend_height = self._legend_shape(width) if has_legend else (0, 0)
        height = top = _height(rows) + legend_height
        self.figure.set_size_inches(width / 72, height / 72)
        self.figure.legends.clear()
        for axes in self.figure.axes:
            axes.set_visible(False)
        for row in rows:
            each, above = width / len(rows[0]), max(plots.above for plots in row)
            for index, plots in enumerate(row):
                plots.place(index * each + self.left, top - above, each - self.left, (width, height))
            top -= _height([row])
        if not columns:
            return []
        spacing: dict[str, Any] = {"handlelength": 1.8, "handletextpad": 0.4, "columnspacing": 0.9, "labelspacing": 0.3}
        spacing |= {"borderpad": 0, "borderaxespad": 0.3, "frameon": False, "loc": "lower center"}
        marks = [key.mark for key in self.keys]
        legend = self.figure.legend(marks, ["x"] * len(marks), ncols=columns, prop=self.font, **spacing)
        tags: Tags = []
        for key, handle, text in zip(self.keys, legend.get_lines(), legend.get_texts(), strict=True):
            text.set_text(key.label)  # given directly, a label that starts with _ may be dropped
            tags += [(handle, "sample", key.about), (text, "key", key.about)]
        return tags

    def saved(self, ending: str) -> bytes:
        undated = {"png": ["Software"], "pdf": ["CreationDate"], "svg": ["Date", "Creator", "Format", "Type"]}[ending]
        self.figure.savefig(content := io.BytesIO(), format=ending, dpi=200, metadata=dict.fromkeys(undated))
        return content.getvalue()

    def svgs(self, numbered: Callable[[About], str]) -> Iterator[tuple[str, About]]:
        for plots in self.panels:
            self.show([[plots]], max(self.least + 25 * len(plots.axes), 195), has_legend=False)
            yield self._svg(plots.tags, numbered), plots.about
        if self.keys:
            yield self._svg(self.show([], WIDTHS["column"]), numbered), ()

    def _svg(self, tags: Tags, numbered: Callable[[About], str]) -> str:
        """An artist can carry only a gid into SVG. Users' text is escaped, so it cannot pass for one."""
        for artist, kind, about in tags:
            artist.set_gid(f"{kind}:{numbered(about)}")
        svg = self.saved("svg").decode()
        svg = re.sub(r'<g id="(\w+):([\d ]*)"', r'<g class="\1" data-about="\2"', svg[svg.index("<svg") :])
        return re.sub(r'(?<=<g) id="\w+"|<style.*?</style>|(?<=>)\s*\n\s*(?=<)', "", svg)
