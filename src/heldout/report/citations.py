"""Citations within a text, and its forms. A kind's `cites` are keys of templates/references.bib."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from heldout.report.latex import escaped, tidy

_MARKER = "\ue000"  # a character for private use, which stands around the keys of a citation
_CITATION = re.compile(f" {_MARKER}([a-z0-9,]+){_MARKER}")
_ACCENTS = {"'": "\u0301", '"': "\u0308"}
_WORD = 10  # em that a word may take without a chance to break


@cache
def entries() -> dict[str, str]:
    text = (files("heldout.report") / "templates" / "references.bib").read_text("utf-8")
    return {entry[entry.index("{") + 1 : entry.index(",")]: entry.strip() for entry in text.split("\n\n")}


def cite(*keys: str) -> str:
    """To follow a word. A key with no entry is left out, as one of a kind from elsewhere may be."""
    known = ",".join(key for key in keys if key in entries())
    return f" {_MARKER}{known}{_MARKER}" if known else ""


def _author_and_year(key: str) -> str:
    fields = dict(re.findall(r"(\w+) = \{(.*)\},", entries()[key]))
    authors = re.sub(r"\{\\(['\"])(\w)\}", lambda found: found[2] + _ACCENTS[found[1]], fields["author"])
    names = [unicodedata.normalize("NFC", author.partition(",")[0]) for author in authors.split(" and ")]
    return f"{' and '.join(names) if len(names) < 3 else f'{names[0]} et al.'}, {fields['year']}"


def _parts(text: str) -> Iterable[tuple[str, list[str]]]:
    """Each stretch of words, with the keys that are cited after it. A source is cited once."""
    pieces, seen = _CITATION.split(text), set[str]()
    for words, keys in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        new = [key for key in keys.split(",") if key in entries() and key not in seen]
        seen.update(new)
        yield words, new


def as_text(text: str) -> str:
    parts = (f"{words} ({'; '.join(map(_author_and_year, keys))})" if keys else words for words, keys in _parts(text))
    return "".join(parts) + "\n"


def as_latex(text: str) -> str:
    body = "".join(
        escaped(words, _WORD) + (f"~\\cite{{{','.join(keys)}}}" if keys else "") for words, keys in _parts(tidy(text))
    )
    lines = re.sub(r"(?<=[a-z0-9)}]\.) (?=[A-Z])", "\n", body)
    return f"% Cites the entries of references.bib.\n{{\\emergencystretch={_WORD}em\n{lines}\\par}}\n"


def as_bibtex(text: str) -> str:
    return "\n".join(entries()[key] + "\n" for _, keys in _parts(text) for key in keys)
