"""Tell a run that hangs from one that is slow."""

import time

from heldout.store.claims import claims_in
from heldout.store.layout import Store
from heldout.store.pulse import Pulse
from heldout.store.results import saved_step

MOST_HANGS = 2  # with no new checkpoint between them
_TIMES_ITS_PACE = 20
_TIMES_FOR_OTHER_WORK = 10
_MOST_DOUBLINGS = 3
_LONGEST_TURN_SECONDS = 2


def hangs_of(store: Store, work: str) -> int:
    """How many of its attempts hung after the checkpoint that it has now. This outlasts a requeue."""
    if not (attempts := claims_in(store.attempts(work))) or store.result(work).exists():
        return 0
    step, endings = saved_step(store, work), (attempt.ending() for attempt in attempts)
    return sum(ending.hung_at == step for ending in endings if ending)


class Silence:
    """The time since a worker's last sign of progress."""

    def __init__(self, pulse: Pulse, hung_seconds: float) -> None:
        self.pulse, self.hung_seconds = pulse, hung_seconds
        self.restart()

    def restart(self, hangs: int = 0) -> None:
        """Each earlier hang doubles the wait, in case the run was only slow."""
        self.patience: int = 2 ** min(hangs, _MOST_DOUBLINGS)
        self.seconds, self.sign, self.looked_at = 0.0, self.pulse.read(), time.monotonic()

    def is_too_long(self) -> bool:
        """Call it at every turn of the pool."""
        sign, now = self.pulse.read(), time.monotonic()
        # What held up the pool, such as a suspended job or a stalled disk, held up its worker too.
        passed = min(now - self.looked_at, _LONGEST_TURN_SECONDS)
        self.seconds, self.sign, self.looked_at = self.seconds + passed if sign == self.sign else 0.0, sign, now
        least = self.hung_seconds * (1 if sign.is_paced else _TIMES_FOR_OTHER_WORK)
        return self.seconds > self.patience * max(least, _TIMES_ITS_PACE * sign.pace)

    def cause(self) -> str:
        pace = f", though no step before took over {self.sign.pace:.2g}" if self.sign.is_paced else ""
        return f"it made no progress for {self.seconds:.0f} seconds{pace}"
