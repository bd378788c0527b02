"""The recorded outcome of each decision. It is written once, and stands whatever becomes of its inputs."""

from contextlib import suppress

from pydantic import model_validator

from heldout.errors import HeldoutError
from heldout.settings.kinds import AnyKind
from heldout.store import upgrade
from heldout.store.files import Record, names_in, write_bytes
from heldout.store.inventory import Inventory, read_inventory
from heldout.store.layout import Store
from heldout.study.decisions.base import Decision, Ruling


class Choice(Record):
    time: str
    decision: AnyKind[Decision]
    ruling: Ruling

    _upgraded = model_validator(mode="before")(upgrade.choice)


def read_choice(store: Store, study: str, decision: str) -> Choice | None:
    path = store.choice(study, decision)
    choice = Choice.read(path) if (is_there := path.exists()) else None
    if is_there and choice is None:
        raise HeldoutError(
            f"{path} is damaged or was edited, so what was chosen is in doubt. Restore it from a copy, or move it "
            "out of that folder: the choice listed in inventory.json then stands, or else it is made again."
        )
    return choice


def read_choices(store: Store, study: str) -> dict[str, int]:
    """The outcome of each decision. The inventory repeats them, so that one whose record is lost is not made again."""
    ids = (name.removesuffix(".json") for name in names_in(store.choices(study)))
    recorded = {id_: choice.ruling.outcome for id_ in ids if (choice := read_choice(store, study, id_))}
    return (read_inventory(store, study) or Inventory()).choices | recorded


def add_choice(store: Store, study: str, choice: Choice) -> None:
    with suppress(FileExistsError):  # another job has just made it, from the same results
        write_bytes(store.choice(study, choice.decision.id), choice.encode(), overwrite=False)
