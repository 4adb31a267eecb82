"""Decides when a worker whose lease has run out counts as dead.

The lease alone proves nothing: the store's clock may have stepped, or the worker be frozen.
"""

import time
from collections.abc import Collection

from failwell.settings import LEASES_OF_DOUBT
from failwell.store.presence import Presence


class LivenessCheck:
    def __init__(self, presence: Presence, lease: float) -> None:
        self._presence, self._lease = presence, lease
        #: When each silent worker was first seen so, on this process's own clock.
        self._since: dict[str, float] = {}

    def dead_among(self, silent: Collection[str]) -> set[str]:
        """Given, again and again, the workers whose lease has run out."""
        now = time.monotonic()
        self._since = {worker_id: self._since.get(worker_id, now) for worker_id in silent}
        return {
            worker_id
            for worker_id, since in self._since.items()
            if self._is_dead(worker_id, now - since)
        }

    def _is_dead(self, worker_id: str, watched: float) -> bool:
        if watched >= (LEASES_OF_DOUBT - 1) * self._lease:
            return True
        # Time for two beats, in case it is only connecting again.
        return watched >= self._lease / 3 and self._presence.is_gone(worker_id)
