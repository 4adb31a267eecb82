"""Holds back a message's early acknowledgement until the journal has its step.

On prefork, the pool process claims the step while the main process acknowledges it. The pool
process says that it has through shared memory. Neither waits for the other, which would cost more
than the claim itself. In the same way, the main process says when it takes a running step over,
and which attempts it has been told are closed.
"""

import mmap
import os
import tempfile
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from billiard.reduction import DupFd

if TYPE_CHECKING:  # A process that only publishes never imports the worker.
    from celery.worker import WorkController


#: In seconds. After that the main process makes the claim itself.
PATIENCE = 0.05
SLOTS = 4096
#: A later attempt may take the slot of an earlier one.
CLOSED_SLOTS = 65_536
_BYTES = 8 * (2 * SLOTS + CLOSED_SLOTS)


class Handshake:
    """Made before the pool starts. A fork inherits its memory, and a spawn is given the file."""

    def __init__(self, worker: "WorkController") -> None:
        self._worker = worker
        #: Each with the time at which patience runs out.
        self._held: dict[int, tuple[Callable[[], None], float]] = {}
        self._due = 0.0
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_BYTES))
            file.flush()
            self._map(os.dup(file.fileno()))

    def _map(self, descriptor: int) -> None:
        self._descriptor = descriptor
        numbers = memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")
        self._claimed, self._interrupted = numbers[:SLOTS], numbers[SLOTS : 2 * SLOTS]
        self.closed = numbers[2 * SLOTS :]

    def __getstate__(self) -> Any:
        return DupFd(self._descriptor)

    def __setstate__(self, shared: Any) -> None:
        self._map(shared.detach())

    def give(self, number: int) -> None:
        self._claimed[number % SLOTS] = number + 1

    def given(self, number: int) -> bool:
        return self._claimed[number % SLOTS] == number + 1

    def interrupt(self, number: int) -> None:
        slot = number % SLOTS
        self._interrupted[slot] = max(self._interrupted[slot], number + 1)

    def may_be_interrupted(self, number: int) -> bool:
        return self._interrupted[number % SLOTS] > number

    def hold(self, number: int, let_go: Callable[[], None]) -> None:
        """Most requests end, and let go by themselves, before the timer comes round."""
        now = time.monotonic()
        self._held[number] = let_go, now + PATIENCE
        self._come_round(now)

    def _come_round(self, now: float) -> None:
        # By the clock and not by a flag, since a lost connection may cancel the timer.
        if now >= self._due:
            self._due = now + PATIENCE
            self._worker.timer.call_after(PATIENCE, self._let_go)

    def release(self, number: int) -> None:
        self._held.pop(number, None)

    def _let_go(self) -> None:
        self._due, now = 0.0, time.monotonic()
        for number, (let_go, until) in list(self._held.items()):
            # One that has only just begun is about to claim for itself.
            if now >= until or self.given(number):
                let_go()
        if self._held:
            self._come_round(time.monotonic())
