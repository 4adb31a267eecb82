"""Decides when a worker whose lease has run out counts as dead.

The lease alone proves nothing: the store's clock may have stepped, or the worker be frozen. So its
silence is watched, on this process's own clock. Outages cut that watch into stretches. Each begins
once the journal has been back for a lease, which gives a live worker six chances to beat.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from failwell.settings import LEASES_OF_DOUBT
from failwell.store.interface import Store
from failwell.store.presence import Presence


@dataclass(frozen=True)
class _Silence:
    #: As this stretch began. Any beat moves it, also one that came while nobody was watching.
    lease_end: int
    stretch: object
    #: When it was first and last seen in this stretch, and its seconds in the earlier ones.
    first: float
    last: float
    earlier: float = 0

    @property
    def watched(self) -> float:
        return self.earlier + self.last - self.first


class LivenessCheck:
    def __init__(
        self, store: Store, presence: Presence, lease: float, stretch: Callable[[], object]
    ) -> None:
        """``stretch`` gives another value after each outage."""
        self._store, self._presence, self._lease, self._stretch = store, presence, lease, stretch
        self._silent: dict[str, _Silence] = {}

    def dead_among(self, silent: Collection[str]) -> set[str]:
        """Given, again and again within each stretch, the workers whose lease has run out."""
        now, stretch = time.monotonic(), self._stretch()
        self._silent = {one: self._seen_again(one, now, stretch) for one in silent}
        return {one for one, silence in self._silent.items() if self._is_dead(one, silence)}

    def _seen_again(self, worker_id: str, now: float, stretch: object) -> _Silence:
        before = self._silent.get(worker_id)
        if before and before.stretch == stretch:
            return replace(before, last=now)
        anew = _Silence(self._store.lease_end(worker_id), stretch, now, now)
        # One that is still connected has not died, and gets its whole time again.
        if before and before.lease_end == anew.lease_end and not self._presence.is_open(worker_id):
            return replace(anew, earlier=before.watched)
        return anew

    def _is_dead(self, worker_id: str, silence: _Silence) -> bool:
        if silence.watched >= (LEASES_OF_DOUBT - 1) * self._lease:
            return True
        # Time for two beats, in case it is only connecting again.
        return silence.last - silence.first >= self._lease / 3 and self._presence.is_gone(worker_id)
