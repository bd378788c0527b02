"""Find records that have gone missing, as after a purge of scratch space. What rests on them is then unknown."""

from dataclasses import dataclass

from heldout.store.claims import claims_in
from heldout.store.inventory import read_inventory
from heldout.store.layout import Store
from heldout.store.packs import Pack, PackFolder, pack_folders
from heldout.store.registrations import Registration, registration_numbers
from heldout.study.loading import Study

_SOME_HOURS = 1e-9


@dataclass(frozen=True)
class Gaps:
    registrations: list[str]  # what shows that some are missing
    intact: int | None  # the registrations before the first missing one; None if none is missing


def registration_gaps(store: Store, study: str, records: list[Registration]) -> Gaps:
    numbers, highest = registration_numbers(store, study)
    if missing := sorted(set(range(1, highest + 1)).difference(numbers)):
        paths = [store.registrations(study) / f"{number:04}.json" for number in missing]
        return Gaps([f"{path} is missing." for path in paths], missing[0] - 1)
    # The list of them may have gone too. But no run is submitted before it is registered.
    registered = {run.run_id for record in records for runs in record.rounds.values() for run in runs}
    for folder in pack_folders(store):
        pack = Pack.read(folder.file)
        if pack and pack.study == study and pack.study_sha256 and any(m.run_id not in registered for m in pack.members):
            return Gaps([f"{store.registrations(study)} lacks the record made before pack {pack.id}."], 0)
    return Gaps([], None)


def expected_packs(store: Store, study: Study) -> dict[str, float]:
    """Each with the node-hours that it is known to have cost. With no inventory, the runs' attempts name them."""
    if inventory := read_inventory(store, study.name):
        return inventory.packs
    claims = (claim for run in study.possible_runs for work in run.works() for claim in claims_in(store.attempts(work)))
    named = {holder.pack for claim in claims if (holder := claim.holder()) and holder.pack}
    packs = {id_: Pack.read(PackFolder(store.pack(id_)).file) for id_ in sorted(named)}
    return {id_: _SOME_HOURS for id_, pack in packs.items() if pack is None or pack.study == study.name}
