"""All that is known of a study, and the tables that are derived from it."""

from collections import defaultdict
from dataclasses import astuple, fields
from functools import cached_property
from typing import TYPE_CHECKING

from heldout.analysis.cost import CLOCK, PROVISIONAL, USES, CostLine, cost_lines, damaged_packs, node_hours
from heldout.analysis.evaluation import Evaluated, Evaluator, Score
from heldout.analysis.table import Table, Value
from heldout.errors import count, some
from heldout.store.packs import LOCAL
from heldout.store.registrations import Registration, read_registrations
from heldout.store.states import Survey
from heldout.study.comparisons import Cell
from heldout.study.loading import Study
from heldout.study.measures import SHARES, STEP_METRICS, TEXT_METRICS, Measure
from heldout.study.own_data import Files
from heldout.study.runs import Run, work_id
from heldout.tasks.datasets import DataSet

if TYPE_CHECKING:
    from heldout.analysis.judgements import Judgement

_PLACE = ("study", "round", "test", "arm", "seed", "run_id")


class Findings:
    def __init__(self, study: Study, survey: Survey, evaluator: Evaluator) -> None:
        self.study, self.survey, self.evaluator, self.store = study, survey, evaluator, survey.store
        self.evaluated: dict[str, Evaluated] = {
            work: evaluated
            for work, status in survey.statuses.items()
            if status.result and (evaluated := evaluator.of(work, status.result))
        }
        self.withheld_tests: dict[str, str] = {}  # each with the hypothesis that it waits for
        self.withheld: set[str] = set()
        self.withheld_tests = self._withheld_tests()
        self.withheld = {run.id for run in study.runs if run.test in self.withheld_tests}
        self.scored = [(run, one) for run in study.runs if (one := self.of(run))]

    def of(self, run: Run) -> Evaluated | None:
        """At its stated checkpoint; None if it is unfinished or withheld."""
        one = None if run.id in self.withheld else self.evaluated.get(run.id)
        return one.at(run.checkpoint) if one else None

    def _withheld_tests(self) -> dict[str, str]:
        """It takes the hypothesis as first registered, so an amendment cannot release a score."""
        waits = {name: test.withhold_until for name, test in self.study.settings.tests.items() if test.withhold_until}
        if not waits:
            return {}
        from heldout.analysis.judgements import judge_study

        judged = judge_study(self.study, self.registrations, self._score)
        held = {
            name
            for name in waits.values()
            if (judged[name].registration.original or judged[name]).outcome == "supported"
        }
        return {test: name for test, name in waits.items() if name not in held}

    @cached_property
    def registrations(self) -> list[Registration]:
        return read_registrations(self.store, self.study.name)

    @cached_property
    def verdicts(self) -> dict[str, "Judgement"]:
        from heldout.analysis.judgements import judge_study  # scipy is slow to import, and `status` needs none

        return judge_study(self.study, self.registrations, self._score)

    @cached_property
    def cost(self) -> list[CostLine]:
        return cost_lines(self.store, self.study)

    def _score(self, cell: Cell) -> Score | None:
        # An amended hypothesis was registered on runs that the study may no longer list.
        listed = cell.work in self.survey.statuses
        evaluated = self.evaluated.get(cell.work) if listed else self.evaluator.of(cell.work)
        is_withheld = cell.run_id in self.withheld or cell.test in self.withheld_tests
        return evaluated.at(cell.checkpoint).score if evaluated and not is_withheld else None

    def files(self) -> dict[str, str]:
        """The same records always give the same bytes."""
        from heldout.analysis.judgements import as_json

        return {
            "scores.csv": self.scores().csv(),
            "measures.csv": self.measures().csv(),
            "convergence.csv": self.convergence().csv(),
            "checkpoints.csv": self.checkpoints().csv(),
            "categories.csv": self.categories().csv(),
            "verdicts.json": as_json(self.verdicts),
            "cost.csv": self.cost_by("round", "node").csv(),
            "cost_lines.csv": Table([f.name for f in fields(CostLine)], [astuple(c) for c in self.cost]).csv(),
        }

    def _place(self, run: Run) -> tuple[Value, ...]:
        return self.study.name, run.round, run.test, run.arm, run.seed, run.id

    def scores(self) -> Table:
        columns = (
            *(*_PLACE, "familiar", "held_out", "train_seconds", "state", "capped", "checkpoint", "marks"),
            *("familiar_examples", "held_out_examples", "steps", "parameters", "tokens", "flops", *TEXT_METRICS),
            *("parts_used", "kit_perplexity", "collapsed", "hardware", "source"),
        )
        rows: list[tuple[Value, ...]] = []
        for run, one in self.scored:
            score, result, sets, kit = one.score, one.result, one.evaluation, one.result.kit
            rows.append(
                (
                    *(*self._place(run), score.familiar, score.held_out),
                    *(round(result.train_seconds, 3), result.outcome, score.capped),
                    *(score.checkpoint, "; ".join(score.marks)),
                    *(
                        (sets.familiar.total, sets.held_out.total)
                        if sets and sets.familiar and sets.held_out
                        else (None, None)
                    ),
                    *(result.steps, *(score.work or (None,) * 3), *map(score.value, TEXT_METRICS)),
                    *((kit.used, round(kit.perplexity, 3), kit.collapsed) if kit else (None, None, None)),
                    *(" + ".join(sorted(score.hardware)), " + ".join(sorted(score.sources))),
                )
            )
        for run in self.study.runs:
            if run.id in self.withheld and run.id in self.evaluated:
                rows.append(
                    (*self._place(run), None, None, None, "withheld", *[None] * (len(columns) - len(_PLACE) - 4))
                )
        return Table(columns, rows)

    def checkpoints(self) -> Table:
        """Every choice of checkpoint, for runs that validated."""
        rows = []
        for run, _ in self.scored:
            last = self.evaluated[run.id]
            steps = {choice: one.step for choice, one in last.evaluation.chosen.items()} if last.evaluation else {}
            for choice, step in ({"last": last.result.steps} | steps).items() if steps else ():
                score = last.at(choice).score
                rows.append((*self._place(run), choice, step, score.familiar, score.held_out, "; ".join(score.marks)))
        return Table((*_PLACE, "checkpoint", "step", "familiar", "held_out", "marks"), rows)

    def at(self, run: Run, score: str = "held_out", **at: int | None) -> tuple[Score, float | None] | None:
        """One of a run's scores at some `refine` or `passes`, once that is made."""
        found = run.locate(score, **at)
        one = self.of(run)
        if one and found and found[0] != run.id:
            one = self.evaluated.get(found[0])
        return (one.score, one.score.value(found[1])) if one and found else None

    def measured(self, run: Run) -> list[tuple[Measure, Evaluated]]:
        """The run as trained, then its finished measures."""
        works = ((measure or Measure(), work_id(run.id, measure)) for measure in (None, *run.measures))
        return [
            (measure, self.evaluated[work])
            for measure, work in works
            if work in self.evaluated and run.id not in self.withheld
        ]

    def measures(self) -> Table:
        names = (
            *SHARES[::-1],
            *TEXT_METRICS,
            "mean_passes",
            "acc",
            "acc_stderr",
            "acc_norm",
            "acc_norm_stderr",
            "perplexity_stderr",
        )
        rows = [
            (
                *self._place(run),
                getattr(run.settings.front_end, "refine", None) if measure.refine is None else measure.refine,
                *(
                    measure.passes or run.settings.passes or None,
                    measure.exit_below,
                    measure.zero_shot.task if measure.zero_shot else None,
                ),
                *(*map(one.score.value, names), one.result.outcome, one.score.capped),
            )
            for run, _ in self.scored
            for measure, one in (self.measured(run) if run.measures else ())
            if not measure.convergence
        ]
        return Table((*_PLACE, "refine", "passes", "exit_below", "benchmark", *names, "state", "capped"), rows)

    def convergence(self) -> Table:
        names: tuple[str, ...] = ("state_rms", *STEP_METRICS, "loss")
        names += tuple(f"{name}_p95" for name in names)
        rows = [
            (*self._place(run), not prefix, number, *(one.score.value(f"{prefix}{name}@{number}") for name in names))
            for run, _ in self.scored
            for measure, one in self.measured(run)
            for prefix in ("", "untrained_")
            for number in range(1, (measure.convergence or 0) + 1)
        ]
        return Table((*_PLACE, "trained", "pass", *names), rows)

    def categories(self) -> Table:
        rows: list[tuple[Value, ...]] = []
        for run, one in self.scored:
            if held_out := one.held_out:
                place, marks = self._place(run), "; ".join(one.score.marks)
                for kind, tallies in (("group", held_out.groups), ("category", held_out.categories)):
                    rows += [(*place, kind, k, t.right, t.total, t.right / t.total, marks) for k, t in tallies.items()]
                rows += [
                    (*place, "first_wrong_step", step, wrong, held_out.total, wrong / held_out.total, marks)
                    for step, wrong in held_out.first_wrong_step.items()
                ]
        return Table((*_PLACE, "kind", "name", "count", "examples", "share", "marks"), rows)

    def cost_by(self, *keys: str) -> Table:
        """Each way of grouping adds up to the same total; idle time has an empty arm, test and run."""
        groups: dict[tuple[Value, ...], list[CostLine]] = defaultdict(list)
        for line in self.cost:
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

    def caveats(self) -> list[str]:
        """What a reader of the numbers must know."""
        notes = [f"{work} finished but cannot be scored: {why}" for work, why in self.evaluator.problems.items()][:5]
        if capped := dict.fromkeys(run.test for run, one in self.scored if one.score.capped):
            notes.append(f"Scores on {some(capped)} are capped: they come from a sample of each set.")
        if chosen := dict.fromkeys(run.arm for run, _ in self.scored if run.checkpoint == "best_held_out"):
            notes.append(f"Checkpoints of {some(chosen)} are chosen on held-out data, which flatters their scores.")
        for name, test in self.study.tests.items():
            if waits := self.withheld_tests.get(name):
                notes.append(f"Scores on {name} are withheld until {waits} is supported.")
            if isinstance(test, Files) and (dataset := DataSet.read(self.store.data(test.id) / "dataset.json")):
                notes += [f"In {name}, {note}" for note in dataset.notes]
        if diverged := [run.label for run, one in self.scored if one.score.diverged]:
            notes.append(f"{count(len(diverged), 'run')} diverged, each scored as 0: {some(diverged, 3)}.")
        if jobs := sorted({c.job for c in self.cost if c.node != LOCAL and c.source in (CLOCK, PROVISIONAL)}):
            notes.append(
                f"sacct has given no final rows for job {some(jobs)}, so cost falls back on the workers' own "
                "clocks or on rows so far, and may be low. `heldout report` asks sacct again."
            )
        if free := len({run.id for run, _ in self.scored} - {line.run_id for line in self.cost}):
            notes.append(f"The cost leaves out {count(free, 'finished run')} that no job of this study trained.")
        if damaged := damaged_packs(self.store):
            notes.append(f"The record of pack {some(damaged)} is damaged, so its cost is in no total.")
        return notes
