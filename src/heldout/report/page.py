"""The report: one page that opens offline, with its figures and tables as files beside it."""

import base64
import re
from typing import Any

from heldout.analysis.study import Analysis
from heldout.analysis.table import Table
from heldout.report import sentences, tables
from heldout.report.axis_figures import draw_axes
from heldout.report.figures import draw_round
from heldout.report.formats import FORMATS
from heldout.report.measure_tables import measure_tables
from heldout.report.pass_figures import draw_passes
from heldout.report.rendering import render
from heldout.report.size_figures import draw_sizes
from heldout.report.tuning import draw_tuning, tuning_table
from heldout.store.files import names_in, write_bytes, write_if_changed
from heldout.study.measures import SHARES
from heldout.tasks.base import LABEL_SCORES


class _Exports:
    """The files beside the page. Their names hold none of the user's text but letters and digits."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def _stem(self, folder: str, ending: str, words: tuple[str, ...]) -> str:
        stem = base = f"{folder}/{re.sub(r'[^a-z0-9]+', '-', '-'.join(words).lower())[:80].strip('-')}"
        number = 1
        while f"{stem}.{ending}" in self.files:
            stem = f"{base}-{(number := number + 1)}"
        return stem

    def table(self, table: Table, *words: str) -> dict[str, Any]:
        stem = self._stem("tables", "csv", words)
        if table.rows:
            self.files |= {f"{stem}.{ending}": write(table).encode() for ending, write in FORMATS.items()}
        return {"table": table, "stem": stem}

    def figure(self, files: dict[str, bytes], *words: str) -> dict[str, str]:
        stem = self._stem("figures", "png", words)
        self.files |= {f"{stem}.{ending}": content for ending, content in files.items()}
        return {"stem": stem, "png": base64.b64encode(files["png"]).decode()}


def write_report(analysis: Analysis) -> None:
    exports, verdicts = _Exports(), analysis.verdicts
    simple = (
        "verdicts",
        "replications",
        "published",
        "kits",
        "mistakes",
        "models",
        "provenance",
        "data",
        "registrations",
    )
    raised = {flag for one in verdicts.values() for _, contrast in one.contrasts() for flag in contrast.flags}
    page = render(
        "report.html",
        analysis,
        sentences=sentences,
        verdicts=verdicts,
        flags={flag: meaning for flag, meaning in sentences.FLAGS.items() if flag in raised},
        comparisons={
            name: exports.table(tables.comparisons(one), "hypothesis", name) for name, one in verdicts.items()
        },
        originals={
            name: exports.table(tables.comparisons(original), "hypothesis", name, "as registered")
            for name, one in verdicts.items()
            if (original := one.registration.original)
        },
        rounds=[_round(analysis, exports, name) for name in analysis.study.settings.rounds],
        categories={key: exports.table(one, "categories", *key) for key, one in tables.categories(analysis).items()},
        measures=[exports.table(table, name) for name, table in measure_tables(analysis).items() if table.rows],
        costs={
            key: exports.table(tables.cost(analysis, key), "cost by", key.removesuffix("_id"))
            for key in ("round", "node", "arm", "test", "run_id")
        },
        tables={name: exports.table(getattr(tables, name)(analysis), name) for name in simple},
    )
    index = analysis.store.report(analysis.study.name)
    for name, content in exports.files.items():
        write_if_changed(index.parent / name, content)
    write_bytes(index, page)
    for folder in ("figures", "tables"):  # a stale file would look like a current result
        (index.parent / folder).mkdir(exist_ok=True)
        for name in names_in(index.parent / folder):
            if f"{folder}/{name}" not in exports.files and name.rpartition(".")[2] in (*FORMATS, "png", "pdf"):
                (index.parent / folder / name).unlink(missing_ok=True)


def _round(analysis: Analysis, exports: _Exports, name: str) -> dict[str, Any]:
    figures: dict[str, list[dict[str, str]]] = {"scores": [], "curves": [], "loss": []}
    for drawing in draw_round(analysis, name):
        figures[drawing.kind].append(exports.figure(drawing.files, drawing.kind, name))
    for key, draw in {"passes": draw_passes, "sizes": draw_sizes, "axes": draw_axes, "tuning": draw_tuning}.items():
        figures[key] = [exports.figure(one.files, one.kind, name, test) for test, one in draw(analysis, name)]
    return {
        "name": name,
        "perplexity": exports.table(tables.scores(analysis, name, "perplexity"), "perplexity", name),
        "figures": figures,
        "tuning": exports.table(tuning_table(analysis, name), "tuning", name),
        **{
            score: exports.table(tables.scores(analysis, name, score), score, name)
            for score in (*SHARES, *LABEL_SCORES)
        },
    }
