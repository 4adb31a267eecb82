"""The journal as tasks meet it: an outage costs them a moment once, and then nothing."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate, TimeLimitExceeded

from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.journal.locate import DjangoSqliteLocation, Location, identity
from failwell.journal.shared import RareWarning, SharedNumber
from failwell.journal.spool import Spool
from failwell.journal.store import Claim, Close, Store, Write
from failwell.model.redact import one_line

logger = logging.getLogger("failwell")

T = TypeVar("T")

QUICK = 0.8
PATIENT = 10.0
#: How long tasks leave the journal alone after it failed to answer.
PAUSE = 5.0

#: How Celery steers a task. A time limit can strike inside any call.
_CELERYS = (TaskPredicate, SoftTimeLimitExceeded, TimeLimitExceeded)

_in_background = ContextVar("failwell_in_background", default=False)


class Journal:
    def __init__(self, location: Location, namespace: str, shared: bool = False) -> None:
        """``shared`` says that the broker or the result backend is on the same server."""
        self.location, self.namespace, self.shared = location, namespace, shared
        self.spool = Spool(identity(location), namespace)
        #: When to try again, or 0 while all is well. One process finds an outage and warns for all.
        self._retry_at = SharedNumber()
        self._failed = RareWarning("A call to the journal failed, so a report may have gaps")
        self._lost = RareWarning("A journal write is lost, so a report will have gaps")

    @cached_property
    def store(self) -> Store:
        """For callers who would rather wait, and want an error."""
        return self.location.open(self.namespace, PATIENT)

    @cached_property
    def quick(self) -> Store:
        return self.location.open(self.namespace, QUICK)

    @property
    def down(self) -> bool:
        return bool(self._retry_at.value)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """For work that no task waits for, and so goes on using a journal that is slow."""
        reset = _in_background.set(True)
        try:
            yield
        finally:
            _in_background.reset(reset)

    def ask(self, call: Callable[[Store], T], probe: bool = False, reads: bool = False) -> T | None:
        """``None`` if the journal is down or the call fails. A ``probe`` tries even in the pause.

        ``reads`` says that the call writes nothing, so it needs no write lock.
        """
        retry_at = self._retry_at.value
        try:
            if isinstance(self.location, DjangoSqliteLocation) and not reads:
                if self.location.locked_by_caller():
                    return None
            if retry_at and not probe:
                if time.monotonic() < retry_at:
                    return None
                self._pause()
            answer = call(self.quick)
        except JournalUnavailable as error:
            # A try that began during an outage must not start another once that is over.
            if self.down or not retry_at:
                self._went_down(error)
            return None
        except _CELERYS:
            raise
        except Exception as error:
            self._failed.give(error)
            return None
        if retry_at and self.down:
            self._retry_at.value = 0
            logger.info("The journal at %s is back.", self.location.label)
        return answer

    def _pause(self) -> None:
        self._retry_at.value = time.monotonic() + PAUSE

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
        except _CELERYS:
            raise
        except Exception as error:
            self._lost.give(error)

    def replay(self, stopping: Callable[[], bool] = bool) -> bool:
        """Sends what was put by. False if some is left. The next sweep finishes what this ends."""
        for writes in self.spool.drain():
            if stopping():
                return False
            try:
                send(self.store, writes)
            except JournalUnavailable:
                raise
            except Exception as error:
                self._lost.give(error)
        return True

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
