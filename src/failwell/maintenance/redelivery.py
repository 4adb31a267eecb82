"""Puts a dead worker's messages back in their queues, where the broker would wait to.

The journal must have given the worker up, and the broker must have lost its connection too: a
worker that is frozen, or cut off from the journal alone, will still run what it has.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from failwell.adapters.brokers import visibility_timeout
from failwell.context import AppContext, logger
from failwell.errors import JournalUnavailable
from failwell.maintenance.liveness import LivenessCheck
from failwell.settings import BEATS_PER_LEASE
from failwell.store.presence import Presence

if TYPE_CHECKING:  # It needs redis-py.
    from failwell.adapters.brokers.unacked import Holder, Unacked


class Redelivery:
    def __init__(
        self, context: AppContext, unacked: "Unacked", liveness: LivenessCheck, on_broker: Presence
    ) -> None:
        self._context, self._unacked, self._on_broker = context, unacked, on_broker
        self._liveness = liveness
        #: The holders with no lease.
        self._silent: list[Holder] = []
        self._next_look = 0.0

    def run(self, trusted: Callable[[], bool], stopping: Callable[[], bool]) -> None:
        """Once the spool is replayed: only the journal keeps a step from starting twice."""
        # This stands for the broker's outages too, which must not count as the journal's.
        with suppress(JournalUnavailable):
            _go_through(self._unacked.put_back_own(), stopping, "a lost connection")
            if self._silent or time.monotonic() >= self._next_look:
                self._look(trusted, stopping)

    def _look(self, trusted: Callable[[], bool], stopping: Callable[[], bool]) -> None:
        context, store, now = self._context, self._context.store, time.monotonic()
        self._next_look = now + context.settings.lease / BEATS_PER_LEASE
        if not trusted():
            return
        others = [one for one in self._unacked.holders() if one.worker_id != context.worker.id]
        live = store.workers() if others else {}
        if not trusted():  # The question itself may have waited out an outage.
            return
        self._silent = [one for one in others if one.worker_id not in live]
        dead = self._liveness.dead_among({one.worker_id for one in self._silent})
        for holder in self._silent:
            # The rescuer goes first: a step that had passed its work on must not run again.
            if holder.worker_id not in dead or store.held(holder.worker_id):
                continue
            if self._on_broker.has_left(holder.worker_id):
                _go_through(self._unacked.put_back(holder), stopping, "a dead worker")
            elif self._liveness.watched(holder.worker_id) > visibility_timeout(context.app):
                self._unacked.forget(holder)


def _go_through(pages: Iterator[int], stopping: Callable[[], bool], whose: str) -> None:
    count = 0
    for page in pages:
        count += page
        if stopping():
            break
    if count:
        logger.info("Put %d messages of %s back in their queues.", count, whose)
