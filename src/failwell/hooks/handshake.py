"""Holds back a message's early acknowledgement until the journal has its step.

On prefork, the pool process claims the step while the main process acknowledges it. The pool
process says that it has through shared memory. Neither waits for the other, which would cost more
than the claim itself.
"""

import mmap
import time
from typing import Any

#: In seconds. After that the main process makes the claim itself.
PATIENCE = 0.05
SLOTS = 4096


class Handshake:
    """Made before the pool forks."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._claimed = memoryview(mmap.mmap(-1, 8 * SLOTS)).cast("q")
        self.held: set[Any] = set()
        self._due = 0.0

    def give(self, holder: str) -> None:
        number = _delivery(holder)
        self._claimed[number % SLOTS] = number + 1

    def given(self, holder: str) -> bool:
        number = _delivery(holder)
        return self._claimed[number % SLOTS] == number + 1

    def hold(self, request: Any) -> None:
        """Most requests end, and let go by themselves, before the timer comes round."""
        self.held.add(request)
        # By the clock and not by a flag, since a lost connection may cancel the timer.
        if (now := time.monotonic()) >= self._due:
            self._due = now + PATIENCE
            self._worker.timer.call_after(PATIENCE, self._let_go)

    def _let_go(self) -> None:
        self._due = 0.0
        for request in list(self.held):
            request.failwell_let_go()


def _delivery(holder: str) -> int:
    return int(holder.split(".")[1])
