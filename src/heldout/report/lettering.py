"""The type of the figures: how wide a label is, where it breaks, and the font that a PDF file embeds."""

import atexit
import re
import shutil
import string
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import matplotlib
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

TYPE, _LINE = 8, 10  # in points, as are all widths
_FILE = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"
_USUAL = frozenset(string.printable + "\N{MINUS SIGN}…")
_MOST_LINES = 6
_LAYOUTS: dict[tuple[object, ...], Any] = {}


class Label(Text):
    """matplotlib lays out each text anew for each file, though most labels are alike and all are in one type."""

    def _get_layout(self, renderer: Any) -> Any:
        alignment = self.get_horizontalalignment(), self.get_verticalalignment(), self.get_rotation()
        if (key := (self.get_text(), alignment, type(self.figure.canvas))) not in _LAYOUTS:
            _LAYOUTS[key] = super()._get_layout(renderer)  # type: ignore[misc]
        return _LAYOUTS[key]


@cache
def width_of(text: str) -> float:
    font = FontProperties(fname=_FILE, size=TYPE)
    return max(text_to_path.get_text_width_height_descent(line or " ", font, False)[0] for line in text.split("\n"))


def height_of(*texts: str) -> int:
    return _LINE * max((text.count("\n") + 1 for text in texts if text), default=0)


@cache
def _advance(character: str) -> float:
    return width_of(f"|{character}|") - width_of("||") if character.isascii() else TYPE


def wrapped(label: str, room: float = 140) -> str:
    """Long lines are broken, and each value of `vary` has a line to itself."""
    lines = []
    for line in label.split("\n"):
        name, _, cell = line.removesuffix("]").partition(" [")
        lines += [name, *cell.split(", ")] if "=" in cell else [line]
    return "\n".join(_broken(line, room) for line in lines)


def _broken(text: str, room: float) -> str:
    """At a space or after a joining sign or, failing that, anywhere."""

    def fits(line: str) -> bool:
        return sum(map(_advance, line.rstrip())) <= room

    lines = [""]
    for word in re.split(r"(?<=[-_/= ])", " ".join(text.split())):
        for piece in [word] if fits(word) else word:
            lines[-1:] = [lines[-1] + piece] if fits(lines[-1] + piece) else [lines[-1].rstrip(), piece]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [lines[_MOST_LINES - 1][:-1] + "…"]
    return "\n".join(lines)


@cache
def _folder() -> Path:
    atexit.register(shutil.rmtree, folder := mkdtemp(prefix="heldout-fonts-"), ignore_errors=True)
    return Path(folder)


@cache
def _cut_down(characters: frozenset[str]) -> FontProperties:
    from fontTools import subset

    options = subset.Options(layout_features=[], legacy_kern=True, name_IDs=["*"], glyph_names=True, hinting=False)
    options.drop_tables += ["GPOS", "GSUB", "GDEF", "MATH", "FFTM"]
    font, subsetter = subset.load_font(_FILE, options), subset.Subsetter(options)
    subsetter.populate(text="".join(characters))
    subsetter.subset(font)
    subset.save_font(font, path := _folder() / f"{hash(characters)}.ttf", options)
    font.close()
    return FontProperties(fname=path, size=TYPE)


def font_for(text: str) -> FontProperties:
    """matplotlib cuts its font down anew for each PDF file, which takes longer than the drawing unless it is small."""
    return _cut_down(_USUAL.union(text))
