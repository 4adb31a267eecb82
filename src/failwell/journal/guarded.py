"""The journal as tasks meet it: an outage costs them a moment once, and then nothing."""

import logging
import mmap
import struct
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.journal.locate import DjangoSqliteLocation, Location, identity
from failwell.journal.spool import Spool
from failwell.journal.store import Claim, Close, Store, Write
from failwell.model.redact import one_line

logger = logging.getLogger("failwell")

T = TypeVar("T")

QUICK = 0.8
PATIENT = 10.0
#: How long tasks leave the journal alone after it failed to answer.
PAUSE = 5.0

_TIME = struct.Struct("d")


class Journal:
    def __init__(self, location: Location, namespace: str) -> None:
        self.location, self.namespace = location, namespace
        self.spool = Spool(identity(location), namespace)
        # When to try again, or 0 while all is well. Pool processes inherit the same memory, so
        # that one of them finds an outage and warns for all.
        self._retry_at = mmap.mmap(-1, _TIME.size)

    @cached_property
    def store(self) -> Store:
        """For callers who would rather wait, and want an error."""
        return self.location.open(self.namespace, PATIENT)

    @cached_property
    def quick(self) -> Store:
        return self.location.open(self.namespace, QUICK)

    @property
    def down(self) -> bool:
        return bool(_TIME.unpack(self._retry_at)[0])

    def ask(self, call: Callable[[Store], T], probe: bool = False, reads: bool = False) -> T | None:
        """``None`` if the journal is down. A ``probe`` tries even during the pause.

        ``reads`` says that the call writes nothing, so it needs no write lock.
        """
        if isinstance(self.location, DjangoSqliteLocation) and not reads:
            if self.location.locked_by_caller():
                return None
        (retry_at,) = _TIME.unpack(self._retry_at)
        if retry_at and not probe:
            if time.monotonic() < retry_at:
                return None
            self._pause()
        try:
            answer = call(self.quick)
        except JournalUnavailable as error:
            # A try that began during an outage must not start another once that is over.
            if self.down or not retry_at:
                self._went_down(error)
            return None
        if retry_at and self.down:
            self._retry_at[:] = _TIME.pack(0)
            logger.info("The journal at %s is back.", self.location.label)
        return answer

    def _pause(self) -> None:
        self._retry_at[:] = _TIME.pack(time.monotonic() + PAUSE)

    def _went_down(self, error: JournalUnavailable) -> None:
        known = self.down
        self._pause()
        if known:
            return
        if isinstance(error, JournalTooNew):
            logger.error("%s Until then tasks run without the journal.", error)
        else:
            logger.warning(
                "The journal at %s is unreachable (%s). Tasks run without it until it is back.",
                self.location.label,
                one_line(error),
            )

    def keep(self, writes: Sequence[Write]) -> None:
        """Puts writes by until the journal is back."""
        try:
            self.spool.put(writes)
        except OSError as error:
            logger.debug("A journal write is lost, so a report will have gaps: %s", error)

    def replay(self) -> None:
        """Sends what was put by. A run that this ends is finished by the next sweep."""
        for writes in self.spool.drain():
            try:
                send(self.store, writes)
            except JournalUnavailable:
                raise
            except Exception as error:
                logger.warning("Dropped a journal write: %s", one_line(error))

    def disconnect(self) -> None:
        for name in ("store", "quick"):
            if name in vars(self):
                vars(self)[name].disconnect()


def send(store: Store, writes: Sequence[Write]) -> bool:
    """True if the caller must finish the run."""
    must_finish = False
    for write in writes:
        if isinstance(write, Claim):
            store.claim(write)
        elif isinstance(write, Close):
            must_finish = store.close(write)
    return must_finish
