"""The report's tables, with numbers rounded for reading."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from heldout.analysis import exports
from heldout.analysis.contrasts import Contrast
from heldout.analysis.cost import UNKNOWN
from heldout.analysis.evaluation import Evaluated, marks_of
from heldout.analysis.study import Analysis
from heldout.analysis.table import Table, Value
from heldout.analysis.verdicts import Verdict
from heldout.report import sentences
from heldout.report.sentences import number
from heldout.settings.base import digest
from heldout.store.results import Code, Provenance
from heldout.study.axes import place_of
from heldout.study.runs import Run
from heldout.tasks.base import FAMILIAR_SCORES

Place = tuple[str, str, str]
_PLACE = ("round", "test", "arm")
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


def cell_text(analysis: Analysis, runs: list[Run], score: str, **at: int | None) -> str:
    """`mean (seeds)`, with ? for a seed that has no score yet."""
    by_seed = [analysis.at(run, score, **at) for run in runs]
    found, placed = list(filter(None, by_seed)), [one[1] if one else None for one in by_seed]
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
        return "?" if not scores and runs[0].locate(score, **at) else ""
    marks = {
        "diverged": any(one.diverged for one in scores),
        "mixed settings": len({(run.settings.model, run.settings.train) for run in runs}) > 1,
    }
    notes = marks_of(scores) + "".join(f" [{mark}]" for mark, applies in marks.items() if applies)
    if marks["diverged"] and len(values) < len(found):  # a mean of the others would flatter the arm
        return f"no mean ({', '.join(number(value) or '?' for value in placed)}){notes}"
    return sentences.mean_and_seeds(fmean(values), placed, len(runs)) + notes


def scores(analysis: Analysis, round_: str, score: str) -> Table:
    cells = by_place(run for run in analysis.study.runs if run.round == round_)
    tests, arms = tests_and_arms(analysis, cells)
    rows = [(test, *(cell_text(analysis, cells.get((round_, test, arm), []), score) for arm in arms)) for test in tests]
    return Table(("test", *arms), [row for row in rows if any(row[1:])], f"{_TITLES[score]}: mean (seeds)")


def tests_and_arms(analysis: Analysis, cells: Iterable[Place]) -> tuple[list[str], list[str]]:
    """Those that occur, in the study file's order."""
    settings, places = analysis.study.settings, list(cells)
    tests, arms = {test for _, test, _ in places}, {arm for _, _, arm in places}
    order = list(settings.tests)
    names = {run.place: order.index(run.test) for run in analysis.study.runs if run.place in tests}
    return sorted(names, key=names.__getitem__), [name for name in settings.arms if name in arms]


def _compared(test: str, one: Contrast, reaches: float | None = None) -> dict[str, str]:
    return {
        "test": test,
        "arm": one.arm.label,
        "its seeds": sentences.seeds(one.arm),
        "against": sentences.seeds(one.against) or number(reaches),
        "difference": number(one.difference, "+.3f", small=True),
        "margin": number(one.margin, small=True),
        "result": sentences.result(one),
        "evidence": sentences.evidence(one),
    }


def comparisons(verdict: Verdict) -> Table:
    others = sorted({name for _, one in verdict.contrasts() for name in one.statistics})
    rows = []
    for test, one in verdict.contrasts():
        row = _compared(test, one, verdict.rule.reaches) | {
            "p (floor)": "" if one.p is None else f"{one.p:.2g} ({one.p_floor:.2g})",
            "corrected p": number(one.p_adjusted, ".2g"),
            "95% interval": " to ".join(number(end, small=True) for end in one.interval or ())
            + " (paired)" * one.paired,
            "chance": number(one.chance, small=True),
            "P(better)": number(one.probability_of_improvement, ".2f"),
            "flags": ", ".join(one.flags),
        }
        for title, key in (("parameters", "parameters"), ("tokens", "tokens"), ("training FLOPs", "flops")):
            row[title] = " / ".join(number(getattr(side, key), ".3g") for side in (one.arm, one.against) if side)
        rows.append((*row.values(), *(number(one.statistics.get(other), ".3g") for other in others)))
    return Table((*row, *others), rows)


def verdicts(analysis: Analysis) -> Table:
    rows = [
        (
            name,
            one.outcome,
            one.registration.status,
            sentences.claim(one),
            sentences.finding(one),
            sentences.all_evidence(one),
            sentences.history(one),
        )
        for name, one in analysis.verdicts.items()
    ]
    return Table(("hypothesis", "outcome", "standing", "claim", "finding", "evidence", "history"), rows, "Verdicts")


def replications(analysis: Analysis) -> Table:
    """Each lead, then its retests. They are never pooled."""
    rows: list[tuple[Value, ...]] = []
    judged = analysis.verdicts
    for name in dict.fromkeys(one.replicates for one in judged.values() if one.replicates in judged):
        assert name
        retests = {other: one for other, one in judged.items() if one.replicates == name}
        retested = {(test, one.arm.label) for retest in retests.values() for test, one in retest.contrasts()}
        for other, verdict in {name: judged[name], **retests}.items():
            for test, one in verdict.contrasts():
                if other != name or one.lead or (test, one.arm.label) in retested:
                    rows.append(("original" if other == name else "retest", other, *_compared(test, one).values()))
    columns = (
        "role",
        "hypothesis",
        "test",
        "arm",
        "its seeds",
        "against",
        "difference",
        "margin",
        "result",
        "evidence",
    )
    return Table(columns, rows, "Leads beside their replications")


def published(analysis: Analysis) -> Table:
    cells = by_place(analysis.study.runs)
    rows = []
    for figure in analysis.study.settings.published:
        own = {
            place_of(round_, runs[0].cell): runs
            for (round_, _, arm), runs in cells.items()
            if (runs[0].test, arm) == (figure.test, figure.arm)
        }
        ours = "; ".join(f"{round_}: {cell_text(analysis, runs, main_score(runs[0]))}" for round_, runs in own.items())
        rows.append((figure.test, figure.system, f"{figure.score:g}", figure.source, figure.arm, ours))
    columns = ("test", "published system", "published figure", "its source", "our arm", "measured here")
    return Table(columns, rows, "Published figures, which were not measured here")


def main_score(run: Run) -> str:
    return run.settings.data.main_score


def _finished(analysis: Analysis) -> Iterator[tuple[Place, list[Evaluated]]]:
    for place, runs in by_place(run for run, _ in analysis.scored).items():
        yield place, list(filter(None, map(analysis.of, runs)))


def categories(analysis: Analysis) -> dict[tuple[str, str], Table]:
    """For each round and test: the mean over seeds, category by arm. A diverged run counts as 0."""
    means: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(dict)
    marks = {}
    for (round_, test, arm), seeds in _finished(analysis):
        if any(one.score.leaked or one.result.work in analysis.hidden for one in seeds):
            continue
        marks[round_, test, arm] = marks_of(one.score for one in seeds)
        sums: dict[str, float] = defaultdict(float)
        for held_out in filter(None, (one.held_out for one in seeds)):
            tallies = {f"all {name}": tally for name, tally in held_out.groups.items()} | held_out.categories
            for name, tally in tallies.items():
                sums[name] += tally.right / tally.total
            for step, wrong in held_out.first_wrong_step.items():
                sums["fails to stop" if step == "end" else f"first wrong at step {step}"] += wrong / held_out.total
        means[round_, test][arm] = {name: total / len(seeds) for name, total in sums.items()}
    tables = {}
    for (round_, test), arms in means.items():
        names = {name for sums in arms.values() for name in sums}
        rows = [
            (name, *(number(sums.get(name, 0.0)) + marks[round_, test, arm] for arm, sums in arms.items()))
            for name in sorted(names, key=_category_order)
        ]
        tables[round_, test] = Table(("category", *arms), rows, f"{round_} / {test}")
    return {key: table for key, table in tables.items() if table.rows}


def _category_order(name: str) -> tuple[bool, bool, str]:
    """Length 9 comes before length 10."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
    return not name.startswith("all "), name.startswith(("first ", "fails ")), padded


def models(analysis: Analysis) -> Table:
    rows = []
    for place, seeds in _finished(analysis):
        results = [one.result for one in seeds if one.evaluation] or [seeds[0].result]
        means = (fmean(getattr(result, key) for result in results) for key in ("tokens", "flops", "train_seconds"))
        sizes = [f"{results[0].parameters:,}", *map(format, means, (",.0f", ".4g", ",.1f"))]
        rows.append((*place, *(sizes if results[0].parameters else ["unknown"] * 3 + sizes[3:])))
    return Table((*_PLACE, "parameters", "tokens", "training FLOPs", "seconds"), rows, "Size and work of a run")


def kits(analysis: Analysis) -> Table:
    rows = []
    for place, seeds in _finished(analysis):
        if found := [one.result.kit for one in seeds if one.result.kit]:
            used = f"{', '.join(str(kit.used) for kit in found)} of {found[0].parts}"
            counted = " and ".join(sorted({kit.counted for kit in found}))
            perplexities = ", ".join(f"{kit.perplexity:.1f}" for kit in found)
            rows.append((*place, used, perplexities, f"{sum(kit.collapsed for kit in found)} of {len(found)}", counted))
    return Table((*_PLACE, "parts used", "perplexity", "collapsed", "counted by"), rows, "Kit use at the end, by seed")


def mistakes(analysis: Analysis) -> Table:
    cells = list(_finished(analysis))
    each = max(1, _MOST_MISTAKES // max(1, len(cells)))
    rows = []
    for place, seeds in cells:
        first = next((one.held_out.mistakes for one in seeds if one.held_out and one.held_out.mistakes), [])
        for wrong in first[:each]:
            rows.append((*place, wrong.category, *map(_clipped, (wrong.input, wrong.target, wrong.prediction))))
    columns = (*_PLACE, "category", "input", "target", "answer up to its first wrong token")
    return Table(columns, rows, "Sample mistakes")


def _clipped(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:75]} ... {text[-75:]}"


def cost(analysis: Analysis, key: str) -> Table:
    exact = exports.cost_by(analysis, key)
    rows = [(row[0] or ("(unknown)" if row[-1] == UNKNOWN else "(idle)"), *row[1:]) for row in exact.rows]
    if rows:
        hours = list(zip(*rows, strict=True))[1:-1]
        totals = (sum(value for value in column if isinstance(value, float)) for column in hours)
        rows.append(("(total)", *totals, ""))
    columns = [
        name.replace("_node_hours", "").replace("_hours", "-hours").replace("gpu", "GPU") for name in exact.columns
    ]
    rounded = [[number(value) if isinstance(value, float) else value for value in row] for row in rows]
    return Table(columns, rounded, f"Cost by {key.removesuffix('_id')}")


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
