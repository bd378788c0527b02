"""What a study said it would run and judge, recorded before its jobs."""

from pydantic import model_validator

from heldout.errors import HeldoutError
from heldout.settings.base import Fields
from heldout.settings.kinds import AnyKind
from heldout.store import upgrade
from heldout.store.files import Record, names_in, write_bytes
from heldout.store.inventory import Inventory, read_inventory
from heldout.store.layout import Store
from heldout.store.results import Code
from heldout.study.comparisons import Plan
from heldout.study.decisions.base import Decision


class RegisteredRun(Fields):
    test: str
    arm: str
    seed: int
    run_id: str


class RegisteredPlan(Fields):
    plan: Plan
    finished_before: int  # of its runs, when it was recorded
    seen_before: int  # runs that could have shown its score by then, finished or not

    _upgraded = model_validator(mode="before")(upgrade.registered_plan)


class Registration(Record):
    time: str
    code: Code
    study_sha256: str
    rounds: dict[str, list[RegisteredRun]]
    hypotheses: dict[str, RegisteredPlan]
    study_code: Code = Code()  # the commit of the study file's folder
    pilots: tuple[str, ...] = ()  # among `rounds`
    decisions: tuple[AnyKind[Decision], ...] = ()

    _upgraded = model_validator(mode="before")(upgrade.with_decisions)


def read_registrations(store: Store, study: str) -> list[Registration]:
    """Oldest first."""
    registrations = []
    for name in names_in(store.registrations(study)):
        path = store.registrations(study) / name
        if (registration := Registration.read(path)) is None:
            raise HeldoutError(
                f"{path} is damaged or was edited, so what was registered is unknown. Restore it from a "
                "copy, or move it out of that folder: the standing of what it may have held is then unknown."
            )
        registrations.append(registration)
    return registrations


def registration_numbers(store: Store, study: str) -> tuple[list[int], int]:
    """Those that are there, and the highest that there ever was."""
    numbers = [int(name[:4]) for name in names_in(store.registrations(study)) if name[:4].isdigit()]
    return numbers, max([*numbers, (read_inventory(store, study) or Inventory()).registrations])


def add_registration(store: Store, study: str, registration: Registration) -> None:
    number = registration_numbers(store, study)[1] + 1
    write_bytes(store.registrations(study) / f"{number:04}.json", registration.encode(), overwrite=False)
