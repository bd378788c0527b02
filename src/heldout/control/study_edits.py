"""Tell that a study's tables were made from another version of its file."""

import difflib
import re

from heldout.store.layout import Store
from heldout.store.registrations import read_registrations
from heldout.study.loading import Study

_LINES_SHOWN = 10


def edit_since_tables(store: Store, study: Study) -> str | None:
    """What changed and what to do, if the file is no longer the one that the tables came from."""
    if (sha256 := _version_of_tables(store, study)) == study.sha256:
        return None
    lines = [f"{study.document.path}, or a file that it names, has changed since the tables were made, so they differ."]
    if (copy := store.frozen_study(study.name, sha256)).exists():
        before, now = copy.read_text("utf-8").splitlines(), study.document.text.splitlines()
        changes = [line for line in difflib.unified_diff(before, now, n=0, lineterm="") if not line.startswith("@@")]
        lines += [f"    {line}" for line in changes[2:][:_LINES_SHOWN]]
        lines.append(f"  To check them against the study as it was, name this copy in its place: {copy}")
    return "\n".join([*lines, "  To make them again from the study as it is, use `heldout report`."])


def _version_of_tables(store: Store, study: Study) -> str:
    basis = store.basis(study.name)
    if basis.exists() and (found := re.search(rb"^(\w+)  study$", basis.read_bytes(), re.MULTILINE)):
        return found[1].decode()
    # Older tables do not say. A version that was never run is taken to be newer than they are.
    records = read_registrations(store, study.name)
    was_run = store.frozen_study(study.name, study.sha256).exists()
    return records[-1].study_sha256 if records and not was_run else study.sha256
