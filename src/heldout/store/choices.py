"""The recorded choice of each tuning. It is written once, and stands whatever becomes of its trials."""

from contextlib import suppress

from heldout.errors import HeldoutError
from heldout.settings.base import Fields
from heldout.store.files import Record, names_in, write_bytes
from heldout.store.inventory import Inventory, read_inventory
from heldout.store.layout import Store
from heldout.study.tuning import Tuning


class Tried(Fields):
    """One candidate, over its seeds."""

    failed: int  # runs that diverged or leaked, and count as scoring 0
    score: float
    familiar_loss: float | None


class Choice(Record):
    time: str
    tuning: Tuning
    tried: tuple[Tried, ...]
    chosen: int  # its place among the candidates


def read_choice(store: Store, study: str, tuning: str) -> Choice | None:
    path = store.choice(study, tuning)
    choice = Choice.read(path) if (is_there := path.exists()) else None
    if is_there and choice is None:
        raise HeldoutError(
            f"{path} is damaged or was edited, so a tuned setting is in doubt. Restore it from a copy, or move it "
            "out of that folder: the choice listed in inventory.json then stands, or else it is made again."
        )
    return choice


def read_choices(store: Store, study: str) -> dict[str, int]:
    """The chosen place, by tuning. The inventory repeats them, so that one whose record is lost is not made again."""
    ids = (name.removesuffix(".json") for name in names_in(store.choices(study)))
    recorded = {id_: choice.chosen for id_ in ids if (choice := read_choice(store, study, id_))}
    return (read_inventory(store, study) or Inventory()).choices | recorded


def add_choice(store: Store, study: str, choice: Choice) -> None:
    with suppress(FileExistsError):  # another job has just made it, from the same results
        write_bytes(store.choice(study, choice.tuning.id), choice.encode(), overwrite=False)
