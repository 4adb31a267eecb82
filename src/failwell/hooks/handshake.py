"""Holds back a message's early acknowledgement until the journal has its step.

On prefork, the pool process claims the step while the main process acknowledges it. The pool
process says that it has through shared memory. Neither waits for the other, which would cost more
than the claim itself.
"""

import mmap
from collections import deque
from typing import Any

#: In seconds. After that the main process makes the claim itself.
PATIENCE = 0.02
SLOTS = 4096


class Handshake:
    """Made before the pool forks."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._claimed = memoryview(mmap.mmap(-1, 8 * SLOTS)).cast("q")
        self._held: deque[Any] = deque()

    def give(self, holder: str) -> None:
        number = _delivery(holder)
        self._claimed[number % SLOTS] = number + 1

    def given(self, holder: str) -> bool:
        number = _delivery(holder)
        return self._claimed[number % SLOTS] == number + 1

    def hold(self, request: Any) -> None:
        """Most requests end, and let go by themselves, before the timer comes round."""
        self._held.append(request)
        if len(self._held) == 1:
            self._worker.timer.call_after(PATIENCE, self._let_go)

    def _let_go(self) -> None:
        while self._held:
            self._held.popleft().failwell_let_go()


def _delivery(holder: str) -> int:
    return int(holder.split(".")[1])
