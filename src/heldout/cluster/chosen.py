"""A pack has every run that its decisions could call for. Its pool trains only those that they do."""

from heldout.errors import HeldoutError
from heldout.store.choices import read_choices
from heldout.store.packs import Pack, PackFolder
from heldout.usercode.isolation import NoAnswer, isolated


def chosen_members(folder: PackFolder, pack: Pack) -> list[int]:
    """Their places in the pack. Open decisions are made first, in a process that may import what scores runs."""
    choices = read_choices(folder.store(), pack.study) if pack.decisions else {}
    if any(decision.id not in choices for decision in pack.decisions):
        try:
            isolated("heldout.analysis.choosing:choose_for", folder)
        except NoAnswer as error:
            raise HeldoutError(f"Choosing which runs to train was stopped: {error}.") from None
        choices = read_choices(folder.store(), pack.study)
    return [index for index, member in enumerate(pack.members) if member.may_be_trained(choices)]
