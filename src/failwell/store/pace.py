"""Finds out whether the journal is so slow that tasks are better off without it.

A slow call proves nothing: it may have been large, or queued behind others, or its process may
have stood still. So it only starts a thread, which times the least that the server can be asked.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from failwell.store.interface import Store
from failwell.store.shared import SharedNumber, logger

#: In seconds, for one round trip. It is quick again at half of that.
SLOW = 0.25
#: So many answers in a row change the verdict.
IN_A_ROW = 4
#: In seconds: how long a verdict outlasts the process that watches.
VERDICT_LASTS = 15.0
#: In seconds: between two tries of a slow journal, and between two false alarms.
REST = 0.5
_TICK = 0.02


class Pace:
    def __init__(self, label: str, store: Callable[[], Store]) -> None:
        self._label, self._store = label, store
        self._slow_until, self._watched_until = SharedNumber(), SharedNumber()
        self._watcher: threading.Thread | None = None
        self._stopping = threading.Event()

    @property
    def slow(self) -> bool:
        until = self._slow_until.value
        return bool(until) and time.monotonic() < until

    def saw(self, seconds: float, heartbeat: bool) -> None:
        """A call took so long. A heartbeat's process always watches, as it outlives the others."""
        if seconds < SLOW and not self._slow_until.value:
            return
        if self._watcher and self._watcher.is_alive():
            return
        if heartbeat or time.monotonic() > self._watched_until.value:
            self._watched_until.set(time.monotonic() + 2 * REST)
            self._stopping = stopping = threading.Event()
            self._watcher = threading.Thread(
                target=self._watch, args=(stopping,), name="failwell_pace", daemon=True
            )
            with suppress(RuntimeError):  # No thread is to be had.
                self._watcher.start()

    def stop(self) -> None:
        self._stopping.set()

    def _watch(self, stopping: threading.Event) -> None:
        slow = quick = 0
        while not stopping.is_set():
            self._watched_until.set(time.monotonic() + 3 * REST)
            try:
                seconds = _round_trip(self._store())
            except Exception:
                return  # An outage is for the callers to find.
            slow = slow + 1 if seconds >= SLOW else 0
            quick = quick + 1 if seconds < SLOW / 2 else 0
            if quick >= IN_A_ROW and self._slow_until.value:
                self._slow_until.set(0)
                logger.info("The journal at %s is quick again.", self._label)
            if slow >= IN_A_ROW and not self._slow_until.value:
                logger.warning(
                    "The journal at %s is slow (%.1f s for an answer). Tasks run without it until "
                    "it is quick again, and their records follow.",
                    *(self._label, seconds),
                )
            if slow >= IN_A_ROW or self.slow:
                self._slow_until.set(time.monotonic() + VERDICT_LASTS)
                stopping.wait(REST)
            elif not slow:
                self._slow_until.set(0)
                return


def _round_trip(store: Store) -> float:
    """On SQL it leaves out the wait for a connection, which is load and not the server's doing."""
    if run := getattr(getattr(store, "link", None), "run", None):
        return float(run(lambda db: _waited_for(lambda: db.ask(db.sql.now, {}))))
    return _waited_for(store.now)


def _waited_for(call: Callable[[], object]) -> float:
    """Counts only the time for which this process was able to run."""
    done, ticks = threading.Event(), []

    def tick() -> None:
        last = time.monotonic()
        while not done.wait(_TICK):
            before, last = last, time.monotonic()
            if last - before < 2 * _TICK:
                ticks.append(last - before)

    threading.Thread(target=tick, name="failwell_tick", daemon=True).start()
    try:
        call()
        return sum(ticks)
    finally:
        done.set()
