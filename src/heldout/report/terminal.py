"""Scores and verdicts as plain text."""

import textwrap
from collections.abc import Sequence

from heldout.analysis.cost import node_hours
from heldout.analysis.findings import Findings
from heldout.analysis.judgements import Judgement
from heldout.report import sentences
from heldout.report.tables import by_place, cell_text

_MOST_ROWS = 40
_WIDTH = 110


def summary(findings: Findings) -> str:
    study, survey = findings.study, findings.survey
    total = len(survey.distinct())
    lines = [f"{study.name}: {total - len(survey.remaining())} of {total} runs finished", ""]
    rows = [
        (
            *place,
            cell_text(findings, runs, "familiar"),
            cell_text(findings, runs, "held_out"),
            cell_text(findings, runs, "perplexity"),
        )
        for place, runs in by_place(study.runs).items()
        if any(run.id in findings.evaluated for run in runs)
    ]
    if 0 < len(rows) <= _MOST_ROWS:
        lines += [
            *_aligned(
                [
                    (
                        "round",
                        "test",
                        "arm",
                        "familiar: mean (seeds)",
                        "held-out: mean (seeds)",
                        "perplexity" * any(row[-1] for row in rows),
                    ),
                    *rows,
                ]
            ),
            "",
        ]
    if findings.verdicts:
        lines += [*verdict_lines(findings.verdicts), ""]
    lines += findings.caveats()
    lines.append(f"Cost:   {node_hours(findings.cost):.3f} node-hours")
    lines.append(f"Scores: {findings.store.derived(study.name) / 'scores.csv'}")
    lines.append(f"Report: {findings.store.report(study.name)}")
    return "\n".join(lines)


def verdict_lines(verdicts: dict[str, Judgement]) -> list[str]:
    lines = []
    for name, judged in verdicts.items():
        lines.append(f"{name}: {judged.outcome}")
        for text in (
            f"Claim: {sentences.claim(judged)}.",
            sentences.finding(judged),
            sentences.standing(judged),
            judged.note,
        ):
            lines += textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        rows = [
            (
                f"    {test}" + (f" ({one.arm.label})" if one.arms else ""),
                f"difference {one.difference:+.4g}",
                f"margin {one.margin:.3g}" if one.margin is not None else "no margin",
                sentences.result(one),
                ", ".join(one.flags),
            )
            for test, one in judged.tests.items()
            if one.difference is not None
        ]
        lines += _aligned(rows)
    return lines or ["The study has no hypotheses."]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
