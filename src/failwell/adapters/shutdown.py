"""Holds a cold shutdown back until the worker's event loop is between two events.

Celery stops the pool inside its signal handler, so whatever the signal interrupted waits for the
pool's processes, which may be waiting for it: to be killed at a time limit, or for a lock on the
journal. Our bookkeeping in the main process would make that hang likelier than in plain Celery.
"""

import os
import signal
import sys
import threading
from functools import partial
from traceback import walk_stack
from typing import Any

from kombu.asynchronous import Hub

#: In seconds. It outlasts a call to a silent journal. A loop that takes longer may be stuck.
PATIENCE = 5


class ColdShutdown:
    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None
        self._held: list[int] = []
        self._pid = 0

    def register(self, hub: Hub) -> None:
        """Each time the loop starts. A worker inside another program has no such handlers."""
        # SIGTERM is cold with REMAP_SIGTERM.
        if self._pipe is None and (numbers := [*filter(_is_cold, ("SIGQUIT", "SIGTERM"))]):
            self._pipe, self._pid = os.pipe(), os.getpid()
            for number in map(signal.Signals.__getitem__, numbers):
                signal.signal(number, partial(self._hold, signal.getsignal(number)))
        if self._pipe:
            hub.add_reader(self._pipe[0], self._wake)

    def _hold(self, celerys: Any, number: int, frame: Any) -> None:
        signal.signal(number, celerys)  # A second signal does not wait.
        running = {one.f_code for one, _ in walk_stack(sys._getframe())}
        # A new pool process has this handler, and the loop on its stack, while it starts.
        if not self._pipe or os.getpid() != self._pid or Hub.create_loop.__code__ not in running:
            celerys(number, frame)
            return
        self._held.append(number)
        # Not ``call_soon``, whose lock the interrupted code may have.
        os.write(self._pipe[1], b".")
        timer = threading.Timer(PATIENCE, self.pass_on)
        timer.daemon = True
        timer.start()

    def _wake(self) -> None:
        assert self._pipe is not None
        os.read(self._pipe[0], 1)
        self.pass_on()

    def pass_on(self) -> None:
        """Only once, from any thread, since Celery takes a second signal for a harder stop."""
        try:
            number = self._held.pop()
        except IndexError:
            return
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _is_cold(name: str) -> bool:
    handler = hasattr(signal, name) and signal.getsignal(getattr(signal, name))
    return getattr(handler, "__name__", "") == "worker_Cold"
