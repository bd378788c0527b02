"""The live status page. It is rewritten while jobs run, and reloads itself, so it needs no server."""

from heldout.analysis.study import Analysis
from heldout.report.rendering import render
from heldout.store.files import write_bytes


def write_status_page(analysis: Analysis, started: bool = False) -> None:
    """`started` says that work is on its way even if none is queued yet."""
    store, name, survey = analysis.store, analysis.study.name, analysis.survey
    live = survey.is_live() or (started and bool(survey.unfinished()))
    write_bytes(
        store.status_page(name), render("status.html", analysis, live=live, has_report=store.report(name).exists())
    )
