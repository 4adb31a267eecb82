"""Lets a pool process tell the main process that the journal has its step.

The main process acknowledges the message, and must not until then. Waiting for a word on a pipe
costs far less than making the same claim twice.
"""

import os
import selectors
import struct
import time
from contextlib import suppress

#: In seconds. After that the main process makes the claim itself.
PATIENCE = 0.05

_NUMBER = struct.Struct("q")


class Handshake:
    """Made before the pool forks."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        # Not epoll, whose registration the pool's processes would share.
        self._selector = selectors.PollSelector()
        self._selector.register(self._read, selectors.EVENT_READ)
        self._given: set[int] = set()

    def give(self, holder: str) -> None:
        with suppress(OSError):
            os.write(self._write, _NUMBER.pack(_delivery(holder)))

    def take(self, holder: str) -> bool:
        number, deadline = _delivery(holder), time.monotonic() + PATIENCE
        while number not in self._given:
            if not self._selector.select(max(0, deadline - time.monotonic())):
                return False
            if len(self._given) > 10_000:
                self._given.clear()  # words that came too late
            words = os.read(self._read, 512 * _NUMBER.size)
            self._given.update(word for (word,) in _NUMBER.iter_unpack(words))
        self._given.remove(number)
        return True


def _delivery(holder: str) -> int:
    return int(holder.partition(".")[2])
