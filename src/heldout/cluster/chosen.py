"""A pack has every run that its decisions could call for. Its pool trains only those that they do."""

import subprocess
import sys

from heldout.errors import HeldoutError
from heldout.store.choices import read_choices
from heldout.store.packs import Pack, PackFolder


def chosen_members(folder: PackFolder, pack: Pack) -> list[int]:
    """Their places in the pack. A choice that is still open is made first, by the code that scores runs."""
    if not pack.decisions:
        return list(range(len(pack.members)))
    if {decision.id for decision in pack.decisions} - read_choices(folder.store(), pack.study).keys():
        command = [sys.executable, "-m", "heldout.analysis.choosing", str(folder.path)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            raise HeldoutError((done.stderr.strip() or "Choosing the tuned settings was stopped.").splitlines()[-1])
    choices = read_choices(folder.store(), pack.study)
    return [index for index, member in enumerate(pack.members) if member.may_be_trained(choices)]
