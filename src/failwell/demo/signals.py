"""Ctrl-C and its kin, held back until the demo can stop without leaving anything half done."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Signals:
    def __init__(self) -> None:
        self._received: int | None = None
        self._abrupt = False
        self._handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> "Signals":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # nohup asks for a hang-up to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def exit_code(self) -> int:
        return 128 + (self._received or signal.SIGINT)

    def check(self) -> None:
        if self._received:
            self._abrupt = False
            raise KeyboardInterrupt

    @contextmanager
    def abrupt(self) -> Iterator[None]:
        """Around a call that blocks, and so would never get to ``check``."""
        self._abrupt = True
        try:
            self.check()
            yield
        finally:
            self._abrupt = False

    def _receive(self, number: int, _: object) -> None:
        self._received = self._received or number
        if self._abrupt:
            self.check()
