"""A list of a study's records, so that one which goes missing is noticed.

It is written anew by every command that runs or reports the study, so a purge by age takes it last.
"""

from pydantic import Field

from heldout.store.files import Record
from heldout.store.layout import Store


class Inventory(Record):
    registrations: int = 0
    packs: dict[str, float] = Field(default_factory=dict)  # each with its node-hours
    choices: dict[str, int] = Field(default_factory=dict, exclude_if=lambda choices: not choices)


def read_inventory(store: Store, study: str) -> Inventory | None:
    return Inventory.read(store.inventory(study))
