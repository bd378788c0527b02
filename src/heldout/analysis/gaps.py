"""Find records that have gone missing, as after a purge of scratch space. What rests on them is then unknown."""

from dataclasses import dataclass

from heldout.store.layout import Store
from heldout.store.packs import stored_packs
from heldout.store.registrations import Registration, registration_numbers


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
    for _, pack in stored_packs(store, study):
        if pack.study_sha256 and any(member.run_id not in registered for member in pack.members):
            return Gaps([f"{store.registrations(study)} lacks the record made before pack {pack.id}."], 0)
    return Gaps([], None)
