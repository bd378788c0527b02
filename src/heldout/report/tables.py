"""The report's tables, with numbers rounded for reading."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from heldout.analysis.evaluation import Evaluated, marks_of
from heldout.analysis.study import Analysis
from heldout.analysis.table import Place as Place
from heldout.analysis.table import Table, Value
from heldout.report.cost_tables import cost as cost
from heldout.report.numerals import average, number, size, spread
from heldout.report.verdict_tables import comparisons as comparisons
from heldout.report.verdict_tables import replications as replications
from heldout.report.verdict_tables import verdicts as verdicts
from heldout.settings.base import digest
from heldout.store.results import Code, Provenance
from heldout.study.axes import place_of
from heldout.study.runs import Run
from heldout.tasks.base import FAMILIAR_SCORES

_TITLES = {
    "held_out": "Held-out score",
    "familiar": "Familiar score",
    "perplexity": "Held-out perplexity",
    "held_out_labels": "Held-out labels right",
    "familiar_labels": "Familiar labels right",
}
_MOST_MISTAKES = 300


def by_place(runs: Iterable[Run]) -> dict[Place, list[Run]]:
    """The seeds of each round, test and arm. Each cell of `vary` is a test of its own. Trials are left out."""
    cells: dict[Place, list[Run]] = defaultdict(list)
    for run in (run for run in runs if not run.is_trial):
        cells[run.round, run.place, run.arm].append(run)
    return {place: sorted(seeds, key=lambda run: run.seed) for place, seeds in cells.items()}


def placed(columns: Sequence[str], rows: Sequence[Sequence[Value]], title: str, keys: int = 0) -> Table:
    """Each row starts with its round, test and arm, which have no need to be in `columns`, and then `keys` labels."""
    about = [[(str(row[0]), str(row[1]), str(row[2]))] for row in rows]
    return Table(("round", "test", "arm", *columns), rows, title, keys=3 + keys, rows_about=about)


def cell_text(analysis: Analysis, runs: list[Run], score: str, **at: int | None) -> str:
    """`mean (seeds)`, with ? for a seed that has no score yet."""
    by_seed = [analysis.at(run, score, **at) for run in runs]
    found, each = list(filter(None, by_seed)), [one[1] if one else None for one in by_seed]
    if runs and score not in FAMILIAR_SCORES and all(run.id in analysis.hidden for run in runs):
        return "pilot" if runs[0].settings.data.gives(score) else ""
    if any(one.leaked for one, _ in found):  # what its other seeds do is in doubt too
        return "[reads later tokens]" if runs[0].settings.data.gives(score) or at else ""
    scores, values = [one for one, _ in found], [value for _, value in found if value is not None]
    if not values:
        if not runs or score not in ("familiar", "held_out", main_score(runs[0])):
            return ""
        if runs[0].id in analysis.withheld:
            return "withheld"
        if any(one.diverged for one in scores):
            return "[diverged]"
        return (
            "?"
            if not scores and runs[0].locate(score, {key: value for key, value in at.items() if value is not None})
            else ""
        )
    marks = {
        "diverged": any(one.diverged for one in scores),
        "mixed settings": len({(run.settings.model, run.settings.train) for run in runs}) > 1,
    }
    notes = marks_of(scores) + "".join(f" [{mark}]" for mark, applies in marks.items() if applies)
    if marks["diverged"] and len(values) < len(found):  # a mean of the others would flatter the arm
        return f"no mean ({', '.join(number(value) or '?' for value in each)}){notes}"
    return spread(each, notes)


def scores(analysis: Analysis, round_: str, score: str) -> Table:
    cells = by_place(run for run in analysis.study.runs if run.round == round_)
    tests, arms = tests_and_arms(analysis, cells)
    texts = {place: text for place, runs in cells.items() if (text := cell_text(analysis, runs, score))}
    tests = [test for test in tests if any(place[1] == test for place in texts)]
    table = Table(
        ("test", *arms),
        [(test, *(texts.get((round_, test, arm), "") for arm in arms)) for test in tests],
        f"{_TITLES[score]} in round {round_}",
        rows_about=[[place for place in texts if place[1] == test] for test in tests],
    )
    return replace(table, columns_about={i: [one for one in cells if one[2] == arm] for i, arm in enumerate(arms, 1)})


def tests_and_arms(analysis: Analysis, cells: Iterable[Place]) -> tuple[list[str], list[str]]:
    """Those that occur, in the study file's order."""
    settings, places = analysis.study.settings, list(cells)
    tests, arms = {test for _, test, _ in places}, {arm for _, _, arm in places}
    order = list(settings.tests)
    names = {run.place: order.index(run.test) for run in analysis.study.runs if run.place in tests}
    return sorted(names, key=names.__getitem__), [name for name in settings.arms if name in arms]


def published(analysis: Analysis) -> Table:
    cells = by_place(analysis.study.runs)
    rows, about = [], []
    for figure in analysis.study.settings.published:
        own = {
            place_of(round_, runs[0].cell): runs
            for (round_, _, arm), runs in cells.items()
            if (runs[0].test, arm) == (figure.test, figure.arm)
        }
        ours = "; ".join(f"{round_}: {cell_text(analysis, runs, main_score(runs[0]))}" for round_, runs in own.items())
        rows.append((figure.test, figure.system, number(figure.score, "g"), figure.source, figure.arm, ours))
        about.append(
            [one for one, runs in cells.items() if runs[0].test == figure.test and figure.arm in (None, one[2])]
        )
    columns = ("test", "published system", "published figure", "its source", "our arm", "measured here")
    return Table(columns, rows, "Published figures, which were not measured here", keys=2, rows_about=about)


def main_score(run: Run) -> str:
    return run.settings.data.main_score


def _finished(analysis: Analysis) -> Iterator[tuple[Place, list[Evaluated]]]:
    for place, runs in by_place(run for run, _ in analysis.scored).items():
        yield place, list(filter(None, map(analysis.of, runs)))


def categories(analysis: Analysis) -> dict[tuple[str, str], Table]:
    """For each round and test: the mean over seeds, category by arm. A diverged run counts as 0."""
    shares: dict[tuple[str, str], dict[str, list[dict[str, float]]]] = defaultdict(dict)
    marks = {}
    for (round_, test, arm), seeds in _finished(analysis):
        if not any(one.score.leaked or one.result.work in analysis.hidden for one in seeds):
            marks[round_, test, arm] = marks_of(one.score for one in seeds)
            shares[round_, test][arm] = [_shares(one) for one in seeds]
    tables = {}
    for (round_, test), arms in shares.items():
        names = sorted({name for seeds in arms.values() for one in seeds for name in one}, key=_category_order)
        rows = [
            (name, *(average([one.get(name, 0.0) for one in arms[arm]], marks[round_, test, arm]) for arm in arms))
            for name in names
        ]
        about = {index: [(round_, test, arm)] for index, arm in enumerate(arms, 1)}
        tables[round_, test] = Table(("category", *arms), rows, f"{round_} / {test}", columns_about=about)
    return {key: table for key, table in tables.items() if table.rows}


def _shares(one: Evaluated) -> dict[str, float]:
    if not (held_out := one.held_out):
        return {}
    tallies = {f"all {name}": tally for name, tally in held_out.groups.items()} | held_out.categories
    return {name: tally.right / tally.total for name, tally in tallies.items()} | {
        "fails to stop" if step == "end" else f"first wrong at step {step}": wrong / held_out.total
        for step, wrong in held_out.first_wrong_step.items()
    }


def _category_order(name: str) -> tuple[bool, bool, str]:
    """Length 9 comes before length 10."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
    return not name.startswith("all "), name.startswith(("first ", "fails ")), padded


def models(analysis: Analysis) -> Table:
    rows = []
    for place, seeds in _finished(analysis):
        results = [one.result for one in seeds if one.evaluation] or [seeds[0].result]
        tokens, flops, seconds = (
            fmean(getattr(result, key) for result in results) for key in ("tokens", "flops", "train_seconds")
        )
        parameters = round(fmean(result.parameters for result in results))
        sizes = map(size, (parameters, tokens, flops)) if parameters else ["unknown"] * 3
        rows.append((*place, *sizes, number(seconds, ".1f")))
    return placed(("parameters", "tokens", "training FLOPs", "seconds"), rows, "Size and work of a run")


def kits(analysis: Analysis) -> Table:
    rows = []
    for place, seeds in _finished(analysis):
        if found := [one.result.kit for one in seeds if one.result.kit]:
            used = f"{', '.join(str(kit.used) for kit in found)} of {found[0].parts}"
            counted = " and ".join(sorted({kit.counted for kit in found}))
            perplexities = ", ".join(f"{kit.perplexity:.1f}" for kit in found)
            rows.append((*place, used, perplexities, f"{sum(kit.collapsed for kit in found)} of {len(found)}", counted))
    return placed(("parts used", "perplexity", "collapsed", "counted by"), rows, "Kit use at the end, by seed")


def mistakes(analysis: Analysis) -> Table:
    cells = list(_finished(analysis))
    each = max(1, _MOST_MISTAKES // max(1, len(cells)))
    rows = []
    for place, seeds in cells:
        first = next((one.held_out.mistakes for one in seeds if one.held_out and one.held_out.mistakes), [])
        for wrong in first[:each]:
            rows.append((*place, wrong.category, *map(_clipped, (wrong.input, wrong.target, wrong.prediction))))
    columns = ("category", "input", "target", "answer up to its first wrong token")
    return placed(columns, rows, "Sample mistakes")


def _clipped(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:75]} ... {text[-75:]}"


def provenance(analysis: Analysis) -> Table:
    counts: Counter[tuple[str, ...]] = Counter()
    for result in {run.id: one.result for run, one in analysis.scored}.values():
        counts.update(dict.fromkeys(map(_made_with, result.provenance), 1))
    columns = ("node", "hardware", "commit", "source hash", "versions", "study's commit", "runs")
    return Table(columns, [(*key, runs) for key, runs in counts.items()], "What the runs were made with")


def _commit(code: Code) -> str:
    return (code.commit or "none")[:10] + " (dirty)" * bool(code.dirty)


def _made_with(one: Provenance) -> tuple[str, ...]:
    versions = ", ".join(f"{name} {version}" for name, version in one.versions.items())
    return one.node or "", one.hardware, _commit(one.code), one.source, versions, _commit(one.study_code)


def data(analysis: Analysis) -> Table:
    results = {(run.test, run.data_id): one.result for run, one in analysis.scored}
    rows = [(test, one.data_id, len(one.data), digest(one.data)[:16]) for (test, _), one in results.items()]
    return Table(("test", "data set", "files", "hash of their checksums"), rows, "Data")


def registrations(analysis: Analysis) -> Table:
    rows = [
        (
            one.time,
            ", ".join(one.rounds),
            len(one.hypotheses),
            one.study_sha256[:16],
            _commit(one.code),
            _commit(one.study_code),
        )
        for one in analysis.registrations
    ]
    return Table(("time", "rounds", "hypotheses", "study hash", "commit", "study's commit"), rows, "Registrations")
