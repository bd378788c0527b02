"""A table as Markdown, LaTeX and CSV. Users' text stays text in each."""

import html
import re
from collections.abc import Callable, Sequence

from heldout.analysis.table import Table, Value

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after \\ these would be read as its options
)


def _texts(row: Sequence[Value], escape: Callable[[str], str]) -> list[str]:
    return [escape(" ".join(str("" if value is None else value).split())) for value in row]


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return html.escape(re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", text), quote=False)

    rows = [_texts(table.columns, escape), ["---"] * len(table.columns), *(_texts(row, escape) for row in table.rows)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(table: Table) -> str:
    header, *rows = (
        " & ".join(_texts(row, lambda text: text.translate(_LATEX))) + r" \\" for row in (table.columns, *table.rows)
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}"
    lines = [r"% Needs \usepackage{booktabs}.", begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def csv(table: Table) -> str:
    return table.csv()


FORMATS = {"csv": csv, "md": markdown, "tex": latex}
