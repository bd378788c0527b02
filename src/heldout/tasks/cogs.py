"""COGS (Kim and Linzen 2020), from its public files."""

from pathlib import Path

from heldout.tasks.examples import Examples

_STRUCTURAL = ("cp_recursion", "pp_recursion", "obj_pp_to_subj_pp")


def generate(files: dict[str, Path]) -> dict[str, Examples]:
    return {
        name: Examples.of(line.split("\t") for line in path.read_text().splitlines()) for name, path in files.items()
    }


def group_of(case: str) -> str:
    """Upstream's division of the 21 cases. All 18 lexical ones alone would already score 0.857."""
    return "structural" if case in _STRUCTURAL else "lexical"
