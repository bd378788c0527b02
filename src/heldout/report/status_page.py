"""The live status page. It is rewritten while jobs run, and reloads itself, so it needs no server."""

from heldout.analysis.findings import Findings
from heldout.report.rendering import render
from heldout.report.run_rows import is_live
from heldout.store.files import write_bytes


def write_status_page(findings: Findings, started: bool = False) -> None:
    """`started` says that work is on its way even if none is queued yet."""
    page = render("status.html", findings, live=started or is_live(findings.survey))
    write_bytes(findings.store.status_page(findings.study.name), page)
