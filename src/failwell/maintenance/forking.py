"""Keeps a prefork worker from forking while one of our threads is at work.

The new pool process would inherit whatever locks that thread held, in SQLite, a driver or the
import system, with nobody to release them.
"""

import os
import threading

#: In seconds. A pool that is short of a process for longer is the greater harm.
PATIENCE = 10


class ForkGuard:
    def __init__(self) -> None:
        #: One for each thread, which holds it while it works.
        self.upkeep, self.beat = threading.RLock(), threading.RLock()
        #: A fork is waiting, so the upkeep should end its round.
        self.wanted = False
        self._taken: list[threading.RLock] = []

    def arm(self) -> None:
        os.register_at_fork(
            before=self._before, after_in_parent=self._after, after_in_child=self._after
        )

    def _before(self) -> None:
        self.wanted = True
        # The beat last, so that it never waits for a slow errback.
        self._taken = [lock for lock in (self.upkeep, self.beat) if lock.acquire(timeout=PATIENCE)]

    def _after(self) -> None:
        self.wanted = False
        while self._taken:
            self._taken.pop().release()
