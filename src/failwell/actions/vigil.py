"""Decides when a worker whose lease has run out counts as dead.

The lease alone proves nothing: the store's clock may have stepped, or the worker be frozen.
"""

import time
from collections.abc import Collection

from failwell.journal.presence import Presence

#: How many leases a silent worker gets while nothing shows that it has died.
PATIENCE = 8


class Vigil:
    def __init__(self, presence: Presence, lease: float) -> None:
        self._presence, self._lease = presence, lease
        #: When each silent worker was first seen so, on this process's own clock.
        self._since: dict[str, float] = {}

    def dead_among(self, silent: Collection[str]) -> set[str]:
        """Given, again and again, the workers whose lease has run out."""
        now = time.monotonic()
        self._since = {boot: self._since.get(boot, now) for boot in silent}
        return {boot for boot, since in self._since.items() if self._is_dead(boot, now - since)}

    def _is_dead(self, boot: str, watched: float) -> bool:
        if watched >= (PATIENCE - 1) * self._lease:
            return True
        # Time for two beats, in case it is only connecting again.
        return watched >= self._lease / 3 and self._presence.is_gone(boot)
