"""The tables and verdicts that are written beside a study's report."""

from collections import defaultdict
from dataclasses import astuple, fields

from heldout.analysis.cost import USES, CostLine, node_hours
from heldout.analysis.study import Analysis
from heldout.analysis.table import Table, Value
from heldout.analysis.tunings import trials
from heldout.specs.measures import STEP_METRICS, Convergence
from heldout.store.files import names_in
from heldout.store.layout import TUNING_TABLE
from heldout.store.results import CURVE_FIELDS, KIT_STATISTICS
from heldout.study.measures import SHARES
from heldout.study.runs import Run
from heldout.tasks.base import LABEL_SCORES
from heldout.tasks.text import TEXT_METRICS

_PLACE = ("study", "round", "test", "arm", "seed", "run_id")


def files(analysis: Analysis) -> dict[str, str]:
    """The same records always give the same bytes."""
    from heldout.analysis.study_verdicts import as_json

    return {
        "scores.csv": scores(analysis).csv(),
        "measures.csv": measures(analysis).csv(),
        "convergence.csv": convergence(analysis).csv(),
        "checkpoints.csv": checkpoints(analysis).csv(),
        "categories.csv": categories(analysis).csv(),
        "curves.csv": curves(analysis).csv(),
        "verdicts.json": as_json(analysis.verdicts),
        "cost.csv": cost_by(analysis, "round", "node").csv(),
        "cost_lines.csv": Table([f.name for f in fields(CostLine)], [astuple(c) for c in analysis.cost]).csv(),
    } | ({TUNING_TABLE: trials(analysis).csv()} if analysis.study.tunings else {})


def _titles(analysis: Analysis) -> tuple[str, ...]:
    return *_PLACE, *analysis.study.axes


def _place(analysis: Analysis, run: Run) -> tuple[Value, ...]:
    values = map(run.values.get, analysis.study.axes)
    return analysis.study.name, run.round, run.test, run.arm, run.seed, run.id, *values


def scores(analysis: Analysis) -> Table:
    others = sorted({name for _, one in analysis.scored for name in one.result.statistics} - {*KIT_STATISTICS.values()})
    labels = [*LABEL_SCORES] * any(test.has_labels for test in analysis.study.tests.values())
    columns = (
        *(*_titles(analysis), "familiar", "held_out", "train_seconds", "state", "capped", "checkpoint", "marks"),
        *("familiar_examples", "held_out_examples", "steps", "parameters", "tokens", "flops", *TEXT_METRICS),
        *("parts_used", "kit_perplexity", "collapsed", "hardware", "source", "reruns", "kit_use_by", *labels, *others),
    )
    rows: list[tuple[Value, ...]] = []
    for run, one in analysis.scored:
        score, result, kit = one.score, one.result, one.result.kit
        familiar = one.evaluation.familiar if one.evaluation else None
        outcome = (score.familiar, score.held_out, round(result.train_seconds, 3), result.outcome)
        marks = (score.capped, score.checkpoint, "; ".join(score.marks))
        examples = (familiar.total, one.held_out.total) if familiar and one.held_out else (None, None)
        work = (result.steps, *(score.effort or (None,) * 3), *map(score.value, TEXT_METRICS))
        use = (kit.used, round(kit.perplexity, 3), kit.collapsed) if kit else (None, None, None)
        made_with = (" + ".join(sorted(score.hardware)), " + ".join(sorted(score.sources)))
        later = (len(names_in(analysis.store.set_aside(run.id))), kit.counted if kit else None)
        statistics = (*map(score.value, labels), *map(result.statistics.get, others))
        rows.append((*_place(analysis, run), *outcome, *marks, *examples, *work, *use, *made_with, *later, *statistics))
    for run in analysis.study.runs:
        if run.id in analysis.withheld and run.id in analysis.evaluated and not run.is_trial:
            row = (*_place(analysis, run), None, None, None, "withheld")
            rows.append(row + (None,) * (len(columns) - len(row)))
    return Table(columns, rows)


def curves(analysis: Analysis) -> Table:
    rows = [
        (run_id, point.step, name, value)
        for run_id, result in {run.id: one.result for run, one in analysis.scored}.items()
        for point in result.curve
        for name, value in (
            {key: getattr(point, key) for key in CURVE_FIELDS} | point.statistics | point.values
        ).items()
        if value is not None
    ]
    return Table(("run_id", "step", "name", "value"), rows)


def checkpoints(analysis: Analysis) -> Table:
    """Every choice of checkpoint, for runs that validated."""
    rows = []
    for run, _ in analysis.scored:
        last = analysis.evaluated[run.id]
        steps = {choice: one.step for choice, one in last.evaluation.chosen.items()} if last.evaluation else {}
        for choice, step in ({"last": last.result.steps} | steps).items() if steps else ():
            score = last.at(choice).score
            rows.append((*_place(analysis, run), choice, step, score.familiar, score.held_out, "; ".join(score.marks)))
    return Table((*_titles(analysis), "checkpoint", "step", "familiar", "held_out", "marks"), rows)


def measures(analysis: Analysis) -> Table:
    """A kind from elsewhere adds its own columns at the end."""
    names = [*SHARES[::-1], *TEXT_METRICS, "mean_passes", "acc", "acc_stderr", "acc_norm", "acc_norm_stderr"]
    columns = [
        *_titles(analysis),
        "refine",
        "passes",
        "exit_below",
        "benchmark",
        *names,
        "perplexity_stderr",
        "state",
        "capped",
    ]
    rows: list[dict[str, Value]] = []
    for run, _ in analysis.scored:
        for measure, one in analysis.measured(run) if run.measures else ():
            if (own := measure.cells()) is not None:
                row = dict(zip(_titles(analysis), _place(analysis, run), strict=True)) | own | one.score.metrics
                row["refine"] = run.settings.front_end.adjustments() if measure.refine is None else measure.refine
                row |= {"passes": measure.passes or run.settings.passes or None, "state": one.result.outcome}
                rows.append(row | {key: getattr(one.score, key) for key in (*SHARES, "capped")})
    columns += sorted({key for row in rows for key in row}.difference(columns))
    return Table(columns, [[row.get(key) for key in columns] for row in rows])


def convergence(analysis: Analysis) -> Table:
    names: tuple[str, ...] = ("state_rms", *STEP_METRICS, "loss")
    names += tuple(f"{name}_p95" for name in names)
    rows = [
        (*_place(analysis, run), not prefix, number, *(one.score.value(f"{prefix}{name}@{number}") for name in names))
        for run, _ in analysis.scored
        for measure, one in analysis.measured(run)
        if isinstance(measure, Convergence)
        for prefix in ("", "untrained_")
        for number in range(1, measure.convergence + 1)
    ]
    return Table((*_titles(analysis), "trained", "pass", *names), rows)


def categories(analysis: Analysis) -> Table:
    rows: list[tuple[Value, ...]] = []
    for run, one in analysis.scored:
        if held_out := one.held_out:
            place, marks = _place(analysis, run), "; ".join(one.score.marks)
            kinds = {"group": held_out.groups, "category": held_out.categories, "labels": held_out.label_categories}
            for kind, tallies in kinds.items():
                rows += [(*place, kind, k, t.right, t.total, t.right / t.total, marks) for k, t in tallies.items()]
            rows += [
                (*place, "first_wrong_step", step, wrong, held_out.total, wrong / held_out.total, marks)
                for step, wrong in held_out.first_wrong_step.items()
            ]
    return Table((*_titles(analysis), "kind", "name", "count", "examples", "share", "marks"), rows)


def cost_by(analysis: Analysis, *keys: str) -> Table:
    """Each way of grouping adds up to the same total; idle time has an empty arm, test and run."""
    groups: dict[tuple[Value, ...], list[CostLine]] = defaultdict(list)
    for line in analysis.cost:
        groups[tuple(getattr(line, key) for key in keys)].append(line)
    rows = [
        (
            *(*group, node_hours(lines), sum(c.gpu_hours for c in lines), sum(c.core_hours for c in lines)),
            *(float(node_hours(line for line in lines if line.use == use)) for use in USES),
            " + ".join(sorted({line.source for line in lines})),
        )
        for group, lines in groups.items()
    ]
    uses = (f"{use}_node_hours" for use in USES)
    return Table((*keys, "node_hours", "gpu_hours", "core_hours", *uses, "source"), rows)
