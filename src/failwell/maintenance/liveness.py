"""Decides when a worker whose lease has run out counts as dead.

The lease alone proves nothing: the store's clock may have stepped, or the worker be frozen. So its
silence is watched, on this process's own clock. Outages cut that watch into stretches. Each begins
once the journal has been back for a lease, which gives a live worker six chances to beat.

The time adds up in a memo, so that it outlives its watchers. Each adds only the time for which it
has seen that memo stand still, so none is counted twice. The worker's next beat erases it.
"""

import json
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from failwell.core.records import dump
from failwell.core.ticket import fresh
from failwell.settings import BEATS_PER_LEASE, LEASES_OF_DOUBT
from failwell.store.interface import Store, Swap
from failwell.store.presence import KEPT_FOR, SILENCE, Presence


@dataclass(frozen=True)
class _Count:
    """What the memo holds."""

    #: New whenever it begins again.
    nonce: str = ""
    #: A claim moves it, and a publisher's renewal, though neither is a beat.
    lease_end: int = 0
    #: In seconds.
    watched: float = 0

    @classmethod
    def load(cls, text: str) -> "_Count":
        with suppress(ValueError, TypeError, KeyError):
            stored = json.loads(text)
            return cls(str(stored["nonce"]), int(stored["lease_end"]), float(stored["watched"]))
        return cls()


@dataclass(frozen=True)
class _Sight:
    """Of one count, in one stretch."""

    count: _Count
    #: When it was first seen, since when it has stood still, and when it was last seen.
    first: float
    still: float
    last: float

    @property
    def watched(self) -> float:
        return self.count.watched + self.last - self.still


class LivenessCheck:
    def __init__(
        self, store: Store, presence: Presence, lease: float, stretch: Callable[[], object]
    ) -> None:
        """``stretch`` gives another value after each outage, and ``None`` between two stretches."""
        self._store, self._presence, self._lease, self._stretch = store, presence, lease, stretch
        self._sights: dict[str, _Sight] = {}
        self._seen_in: object = None

    def dead_among(self, silent: Collection[str]) -> set[str]:
        """Given, again and again within each stretch, the workers whose lease has run out."""
        # In this order, so that a freeze of this process is never taken for watched time.
        now, stretch = time.monotonic(), self._stretch()
        before = self._sights if stretch == self._seen_in else {}
        seen = {one: self._see(one, before.get(one), now) for one in silent if stretch is not None}
        self._sights, self._seen_in = {one: sight for one, sight in seen.items() if sight}, stretch
        return {one for one, sight in self._sights.items() if self._is_dead(one, sight)}

    def watched(self, dead: str) -> float:
        """For how many seconds one that has just been found dead has been seen to be silent."""
        return self._sights[dead].watched

    def _see(self, worker_id: str, before: _Sight | None, now: float) -> _Sight | None:
        stored = self._store.memo(SILENCE, worker_id)
        count, lease_end = _Count.load(stored), self._store.lease_end(worker_id)
        if before and before.count.nonce != count.nonce:
            before = None
        # Tidying and rescues move it back. So may a renewal after a clock's step, if nobody looked.
        moved = lease_end > count.lease_end if before else lease_end != count.lease_end
        if moved or not count.nonce:
            return self._begin(worker_id, stored, lease_end)
        if not before or before.count != count:
            read = time.monotonic()
            return _Sight(count, before.first if before else read, read, read)
        sight = replace(before, last=now)
        if now - sight.still >= self._lease / BEATS_PER_LEASE or lease_end != count.lease_end:
            more = _Count(count.nonce, lease_end, sight.watched)
            if self._save(worker_id, stored, more):
                return replace(sight, count=more, still=now)
        return sight

    def _begin(self, worker_id: str, stored: str, lease_end: int) -> _Sight | None:
        if old := self._store.due_memos(SILENCE, 100, int(self._lease * 1000)):
            self._store.swap_memos([Swap(SILENCE, name, text, "") for name, text in old.items()])
        count = _Count(fresh(4), lease_end)
        saved, now = self._save(worker_id, stored, count), time.monotonic()
        return _Sight(count, now, now, now) if saved else None

    def _save(self, worker_id: str, stored: str, count: _Count) -> bool:
        swap = Swap(SILENCE, worker_id, stored, dump(vars(count)), KEPT_FOR * 1000)
        return self._store.swap_memos([swap])[0]

    def _is_dead(self, worker_id: str, sight: _Sight) -> bool:
        unbroken, enough = sight.last - sight.first, (LEASES_OF_DOUBT - 1) * self._lease
        if unbroken >= enough or sight.watched >= 2 * enough:
            return True
        # One that is still connected may have thawed during an outage, and then frozen again.
        if sight.watched >= enough and not self._presence.is_open(worker_id):
            return True
        # Time for two beats, in case it is only connecting again.
        return unbroken >= self._lease / 3 and self._presence.is_gone(worker_id)
