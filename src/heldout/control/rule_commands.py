"""The commands of the workflow's local rules: `python -m heldout.control.rule_commands STEP BRIEF [DATA_ID]`."""

import sys
from pathlib import Path

from heldout.control.aggregate import aggregate, analyse
from heldout.data.datasets import StoredData, ensure_dataset
from heldout.errors import HeldoutError, explained
from heldout.report.terminal import summary
from heldout.store.files import Record, write_bytes
from heldout.store.layout import Store
from heldout.study.loading import load_study

_SACCT_PATIENCE_SECONDS = 20


class Brief(Record):
    """What one invocation's rules need. They read frozen copies, so the study file may be edited meanwhile."""

    results: str
    mirror: str | None
    studies: list[str]
    data: dict[str, StoredData]


def run_step(step: str, brief_file: Path, data_id: str = "") -> None:
    if (brief := Brief.read(brief_file)) is None:
        raise HeldoutError(f"{brief_file} was removed while in use. Type the same command again.")
    store = Store(brief.results)
    if step == "data":
        ensure_dataset(store, brief.data[data_id], brief.mirror)
    elif step == "evaluate":
        for path in brief.studies:
            analyse(store, load_study(path), brief.mirror)
    else:
        found = (aggregate(store, load_study(path), brief.mirror, _SACCT_PATIENCE_SECONDS) for path in brief.studies)
        write_bytes(summary_file(brief_file), "\n\n".join(map(summary, found)).encode())


def summary_file(brief_file: Path) -> Path:
    return brief_file.with_name("summary.txt")


def main() -> None:
    with explained():
        run_step(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])


if __name__ == "__main__":
    main()
