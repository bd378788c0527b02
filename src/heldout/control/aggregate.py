"""Bring a study's derived files up to date with its records."""

import sys

from heldout.analysis import exports
from heldout.analysis.evaluation import Evaluator
from heldout.analysis.study import Analysis
from heldout.cluster import slurm
from heldout.cluster.accounting import save_accounting
from heldout.report.status_page import write_status_page
from heldout.store.files import write_bytes
from heldout.store.layout import Store
from heldout.store.states import Survey
from heldout.study.loading import Study


def survey_of(store: Store, study: Study) -> Survey:
    return Survey(store, study.name, study.runs, slurm.queued_runs(slurm.known_jobs(store)))


def analyse(store: Store, study: Study, mirror: str | None = None) -> Analysis:
    """Checks any new predictions against the answers."""
    return Analysis(study, survey_of(store, study), Evaluator(store, mirror))


def aggregate(store: Store, study: Study, mirror: str | None = None, patience: float = 0) -> Analysis:
    from heldout.report.page import write_report  # matplotlib is slow to import

    store.create()
    if slurm.is_installed() and (problem := save_accounting(store, patience)):
        print(f"Cost is not final: {problem}.", file=sys.stderr)
    analysis = analyse(store, study, mirror)
    analysis.survey.save_ledger()
    for name, text in exports.files(analysis).items():
        write_bytes(store.derived(study.name) / name, text.encode())
    write_status_page(analysis)
    write_report(analysis)
    return analysis
