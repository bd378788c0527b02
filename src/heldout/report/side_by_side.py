"""`heldout compare`: the arms of several studies in one table and one figure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.analysis.scores import marks_of
from heldout.analysis.study import Analysis
from heldout.analysis.table import Table
from heldout.errors import HeldoutError, some
from heldout.report.drawing import Chart, draw
from heldout.report.formats import FORMATS
from heldout.report.numerals import size
from heldout.report.plots import Panel, Scale, Strip
from heldout.report.tables import by_place, cell_text, main_score
from heldout.report.terminal import aligned
from heldout.settings.base import digest
from heldout.store.files import write_bytes
from heldout.study.axes import shown
from heldout.study.runs import Run

_EXPLORATORY = "Exploratory: no hypothesis was registered for this comparison."
_SCORES = {
    "familiar": "familiar",
    "held_out": "held-out",
    "held_out_labels": "held-out labels",
    "perplexity": "perplexity",
}
_PLACES = ("folder", "file", "files", "path")  # where something lies, which decides no result
_TEXTS = ("source", "helpers", "frozen", "watched", "sha256")  # shown by a short hash
_MOST_DRAWN = 150


@dataclass(frozen=True)
class _Row:
    analysis: Analysis
    runs: list[Run]  # its seeds

    @property
    def names(self) -> tuple[str, ...]:
        return self.analysis.study.name, self.runs[0].round, self.runs[0].place, self.runs[0].arm

    def settings(self) -> dict[str, str]:
        """Seeds that differ in a setting give all their values."""
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for run in {run.recipe: run for run in reversed(self.runs)}.values():
            content = run.settings.model_dump(mode="json", exclude={"seed"})
            content["test"] = content.pop("data") | {"draw": "per_seed" if run.has_own_draw else "once"}
            for key, value in _flat(content | {"checkpoint": run.checkpoint}):
                found[key][value] = None
        return {key: " or ".join(values) for key, values in found.items()}


def _flat(content: Any, *at: str) -> Iterator[tuple[str, str]]:
    is_code = len(at) > 1 and "settings" not in at[:-1]  # below `settings`, the names are the user's
    if content is None or (is_code and at[-1] in _PLACES):
        return
    if is_code and at[-1] in _TEXTS:
        yield from [(".".join(at), digest(content)[:8])] * bool(content)
    elif isinstance(content, dict) or (isinstance(content, list) and any(isinstance(one, dict) for one in content)):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _flat(value, *at, str(key))
    else:
        yield ".".join(at), str(shown(content))


def side_by_side(analyses: Sequence[Analysis], folder: Path) -> str:
    """Writes the files, and returns what to print. Rows that were scored on the same examples stand together."""
    groups: dict[str, list[_Row]] = defaultdict(list)
    for analysis in analyses:
        for runs in by_place(analysis.study.runs).values():
            if any(run.id in analysis.evaluated for run in runs):
                groups[f"{runs[0].data_id} {runs[0].has_own_draw}"].append(_Row(analysis, runs))
    shown_ = {id(row.analysis) for rows in groups.values() for row in rows}
    if empty := [one.study.name for one in analyses if id(one) not in shown_]:
        raise HeldoutError(f"{analyses[0].store.root} has no finished run of {some(empty)}. Check --results.")
    table = _table(list(groups.values()))
    files = {ending: write(table).encode() for ending, write in FORMATS.items()}
    notes = [f"The rows are of {len(groups)} data sets. Compare scores only within one."] * (len(groups) > 1)
    if len(table.rows) > _MOST_DRAWN:
        notes.append(f"There is no figure, since it is limited to {_MOST_DRAWN} rows.")
        for ending in ("png", "pdf"):
            (folder / f"comparison.{ending}").unlink(missing_ok=True)
    else:
        drawing = draw(_chart(list(groups.values()), analyses))
        files |= {ending: drawing.files[ending] for ending in ("png", "pdf")}
    for ending, content in files.items():
        write_bytes(folder / f"comparison.{ending}", content)
    lines = aligned([[str(cell) for cell in row[:-1]] for row in (table.columns, *table.rows)])
    return "\n".join([_EXPLORATORY, "", *lines, "", *notes, f"Written: {folder / 'comparison'}.{{{','.join(files)}}}"])


def _table(groups: list[list[_Row]]) -> Table:
    rows = [(number, row) for number, group in enumerate(groups, 1) for row in group]
    settings = [row.settings() for _, row in rows]
    keys = dict.fromkeys(key for own in settings for key in own)
    columns: dict[str, list[str]] = {"data": [str(number) for number, _ in rows]}
    columns |= {title: [row.names[i] for _, row in rows] for i, title in enumerate(("study", "round", "test", "arm"))}
    for score, title in _SCORES.items():
        if any(texts := [cell_text(row.analysis, row.runs, score) for _, row in rows]):
            columns[f"{title}: mean (seeds)"] = texts
    sizes = ([one.result.parameters for one in map(row.analysis.of, row.runs) if one] for _, row in rows)
    columns["parameters"] = [size(max(own, default=0) or None) for own in sizes]
    columns |= {key: values for key in keys if len({*(values := [own.get(key, "") for own in settings])}) > 1}
    columns["standing"] = ["exploratory"] * len(rows)
    return Table(list(columns), list(zip(*columns.values(), strict=True)), _EXPLORATORY, _EXPLORATORY, keys=5)


def _chart(groups: list[list[_Row]], analyses: Sequence[Analysis]) -> Chart:
    """A panel for each data set, and a colour for each study."""
    panels = []
    for number, rows in enumerate(groups, 1):
        name, strips = main_score(rows[0].runs[0]), []
        for row in rows:
            scores = list(filter(None, map(row.analysis.of, row.runs)))
            values = [] if any(score.leaked for score in scores) else [s.values.get(name, math.nan) for s in scores]
            label = "{} / {}\n{}\n{}".format(*row.names) + marks_of(scores)
            strips.append(Strip(label, analyses.index(row.analysis), values))
        x = Scale(f"{_SCORES.get(name, name)}: seeds and mean")
        panels.append(Panel(f"data {number} (exploratory)", x, strips=strips))
    return Chart(panels)
