"""Shows that a publisher which takes its time is alive, as a worker's heartbeat and presence do.

A header may come from a slow generator, or wait for the broker. Most are out within milliseconds,
so one thread watches them all, and only one that lasts gets a thread and a connection of its own.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from failwell.context import AppContext, logger
from failwell.errors import JournalUnavailable
from failwell.settings import BEATS_PER_LEASE
from failwell.store.locate import presence

#: In seconds. A publisher that has lasted from one look to the next is slow.
LOOK_EVERY = 0.25

#: By process, since a fork has no thread for its parent's. There is a thread for each entry.
_started: dict[int, set["Pulse"]] = {}
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Pulse:
    def __init__(self, context: AppContext, name: str, renew: Callable[[], object]) -> None:
        self._context, self._name, self._renew = context, name, renew
        # A renewal after the close could bring back a run that has been dropped.
        self._stopped, self._renewing = False, threading.Lock()

    def start(self) -> None:
        with _lock:
            first = os.getpid() not in _started
            _started.setdefault(os.getpid(), set()).add(self)
        # Not under the lock: this yields to other greenlets, and the lock may be a native one.
        if first:
            try:
                threading.Thread(target=_watch, name="failwell_pulses", daemon=True).start()
            except RuntimeError:
                del _started[os.getpid()]
                raise

    def stop(self) -> None:
        with _lock:
            _started.get(os.getpid(), set()).discard(self)
        with self._renewing:
            self._stopped = True

    def beat(self) -> None:
        context, journal = self._context, self._context.journal
        assert journal is not None
        try:
            line = presence(journal.location, journal.quick, context.namespace, self._name)
            try:
                while not self._stopped:
                    with suppress(JournalUnavailable):
                        with self._renewing:
                            if not self._stopped:
                                self._renew()
                        line.keep()
                    time.sleep(context.settings.lease / BEATS_PER_LEASE)
            finally:
                line.leave()
        except Exception:
            logger.debug("Could not show that a publisher is alive", exc_info=True)


def _watch() -> None:
    seen: set[Pulse] = set()
    while True:
        time.sleep(LOOK_EVERY)
        with _lock:
            own = _started[os.getpid()]
            if not own:
                del _started[os.getpid()]
                return
            slow, seen = own & seen, own - seen
            own -= slow
        for pulse in slow:
            threading.Thread(target=pulse.beat, name="failwell_pulse", daemon=True).start()
