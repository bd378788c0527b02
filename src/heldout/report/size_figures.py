"""Score against the size of the examples, for any test whose categories differ only in one number."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from heldout.analysis.evaluation import Evaluated, marks_of
from heldout.analysis.study import Analysis
from heldout.report.figures import Drawing, add_legend, colour_of, drawn, short
from heldout.report.tables import by_place
from heldout.tasks.checking import SetScores

_NUMBERED = re.compile(r"(\D*)(\d{1,9})(\D*)")
_SHADE = "#E8E8E8"

Arms = dict[str, list[Evaluated]]


def draw_sizes(analysis: Analysis, round_: str) -> Iterator[tuple[str, Drawing]]:
    """Each with its test. As in the table of categories, an arm that leaks or belongs to a pilot is left out."""
    tests: dict[str, Arms] = defaultdict(dict)
    for (_, test, arm), runs in by_place(run for run, _ in analysis.scored if run.round == round_).items():
        seeds = list(filter(None, map(analysis.of, runs)))
        if not any(one.score.leaked or one.result.work in analysis.hidden for one in seeds):
            tests[test][arm] = seeds
    for test, arms in tests.items():
        seeds = [one for of_arm in arms.values() for one in of_arm]
        familiar = _sizes(name for one in seeds if one.evaluation for name in _categories(one.evaluation.familiar))
        held_out = _sizes(name for one in seeds for name in _categories(one.held_out))
        if len(held_out) != 1 or "" in held_out:
            continue
        (title,) = held_out
        seen = familiar.get(title)
        if trained := analysis.study.tests[test].trained_range() or (seen and (min(seen), max(seen))):
            yield test, drawn("sizes", partial(_figure, analysis, test, arms, title, trained))


def _categories(scores: SetScores | None) -> Iterable[str]:
    return scores.categories if scores else ()


def _split(category: str) -> tuple[str, int]:
    """Its words and its number. The words are empty if it has not exactly one number."""
    found = _NUMBERED.fullmatch(category)
    return (" ".join((found[1] + found[3]).split()) or "category", int(found[2])) if found else ("", 0)


def _sizes(categories: Iterable[str]) -> dict[str, set[int]]:
    sizes = defaultdict(set)
    for title, size in map(_split, categories):
        sizes[title].add(size)
    return sizes


def by_size(seeds: list[Evaluated], title: str, field: str) -> dict[int, list[float]]:
    """Each seed's share right, over both sets. A diverged run counts as 0."""
    shares = []
    for one in seeds:
        sums: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        for scores in filter(None, (one.evaluation.familiar, one.held_out) if one.evaluation else ()):
            for category, tally in getattr(scores, field).items():
                if (place := _split(category))[0] == title:
                    sums[place[1]][0] += tally.right
                    sums[place[1]][1] += tally.total
        shares.append({size: right / total for size, (right, total) in sums.items()})
    sizes = sorted({size for of_seed in shares for size in of_seed})
    return {size: [of_seed.get(size, 0.0) for of_seed in shares] for size in sizes}


def _figure(analysis: Analysis, test: str, arms: Arms, title: str, trained: tuple[float, float]) -> Figure:
    panels = {"categories": "examples right"}
    panels |= {"label_categories": "labels right"} if analysis.study.tests[test].has_labels else {}
    figure = Figure(figsize=(6.4, 3.0), layout="constrained")
    for (field, name), axes in zip(panels.items(), figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        axes.axvspan(trained[0] - 0.5, trained[1] + 0.5, color=_SHADE, lw=0, gid="trained")
        for arm, seeds in arms.items():
            _plot(axes, by_size(seeds, title, field), colour_of(analysis, arm))
        axes.set(ylim=(-0.03, 1.03), xlabel=short(title), ylabel=f"share of {name}")
        axes.locator_params(axis="x", integer=True)
    figure.suptitle(short(test) + marks_of(one.score for seeds in arms.values() for one in seeds), size=9.5)
    keys = {"one seed": Line2D([], [], marker="o", ls="", color="#555555", ms=2.5)}
    add_legend(figure, analysis, arms, keys | {"trained on": Line2D([], [], color=_SHADE, lw=8)})
    return figure


def _plot(axes: Axes, shares: dict[int, list[float]], colour: str) -> None:
    dots = [(size, share) for size, of_size in shares.items() for share in of_size]
    axes.plot([x for x, _ in dots], [y for _, y in dots], "o", color=colour, ms=2.5, alpha=0.5, mew=0)
    axes.plot(list(shares), [fmean(of_size) for of_size in shares.values()], color=colour, lw=1.5)
