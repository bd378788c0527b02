"""What a study said it would run and judge, recorded before its jobs."""

from heldout.errors import HeldoutError
from heldout.settings.base import Fields
from heldout.store.files import Record, names_in, write_bytes
from heldout.store.layout import Store
from heldout.store.results import Code
from heldout.study.comparisons import Plan


class RegisteredRun(Fields):
    test: str
    arm: str
    seed: int
    run_id: str


class RegisteredPlan(Fields):
    plan: Plan
    finished_before: int  # of its runs, when it was recorded


class Registration(Record):
    time: str
    code: Code
    study_sha256: str
    rounds: dict[str, list[RegisteredRun]]
    hypotheses: dict[str, RegisteredPlan]


def read_registrations(store: Store, study: str) -> list[Registration]:
    """Oldest first."""
    registrations = []
    for name in names_in(store.registrations(study)):
        path = store.registrations(study) / name
        if (registration := Registration.read(path)) is None:
            raise HeldoutError(
                f"{path} is damaged or was edited, so what was registered is unknown. Restore it from a "
                "copy, or move it out of that folder: hypotheses recorded only there become exploratory."
            )
        registrations.append(registration)
    return registrations


def add_registration(store: Store, study: str, registration: Registration) -> None:
    folder = store.registrations(study)
    number = max((int(name[:4]) for name in names_in(folder)), default=0) + 1
    write_bytes(folder / f"{number:04}.json", registration.encode(), overwrite=False)
