"""The live status page. It is rewritten while jobs run, and reloads itself, so it needs no server."""

from heldout.analysis.study import Analysis
from heldout.report.rendering import render
from heldout.report.run_rows import is_live
from heldout.store.files import write_bytes


def write_status_page(analysis: Analysis, started: bool = False) -> None:
    """`started` says that work is on its way even if none is queued yet."""
    page = render("status.html", analysis, live=started or is_live(analysis.survey))
    write_bytes(analysis.store.status_page(analysis.study.name), page)
