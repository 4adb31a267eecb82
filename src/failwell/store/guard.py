"""The journal as tasks meet it: an outage costs them a moment once, and then nothing."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate, TimeLimitExceeded

from failwell.core.redaction.redact import one_line
from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.store import spool
from failwell.store.interface import Claim, Close, Store, Write
from failwell.store.locate import (
    DjangoSqliteLocation,
    Location,
    RedisLocation,
    SqlLocation,
    identities,
)
from failwell.store.pace import Pace
from failwell.store.shared import RareWarning, SharedNumber

logger = logging.getLogger("failwell")

T = TypeVar("T")

QUICK = 0.8
#: For the results' own PostgreSQL, which tasks wait for anyway. One connect is many round trips.
QUICK_ON_SHARED_SQL = 4.0
PATIENT = 10.0
#: How long tasks leave the journal alone after it failed to answer.
PAUSE = 5.0
#: No call to Redis takes so long, unless its process stands still. SQL's waits allow for that.
FROZEN = 60.0
#: How long one replay to a slow journal goes on, so that the other chores get their turn.
ROUND = 5.0
#: How many runs it sends side by side, and how many attempts it reads to find them.
LANES, WINDOW = 8, 128
EXPIRE_EVERY = 3600.0

#: How Celery steers a task. A time limit can strike inside any call.
_CELERYS = (TaskPredicate, SoftTimeLimitExceeded, TimeLimitExceeded)

_in_background = ContextVar("failwell_in_background", default=False)


class Journal:
    def __init__(self, location: Location, namespace: str, shared: bool = False) -> None:
        """``shared`` says that the broker or the result backend is on the same server."""
        self.location, self.namespace = location, namespace
        self.spool = spool.Spool(namespace, identities(location))
        #: When to try again, or 0 while all is well. One process finds an outage and warns for all.
        self._retry_at, self._back_at = SharedNumber(), SharedNumber()
        self._failed = RareWarning("A call to the journal failed, so a report may have gaps")
        self._lost = RareWarning("A journal write is lost, so a report will have gaps")
        self._pace = Pace(location.label, lambda: self.store)
        # Tasks would wait for a shared server anyway, and a busy file is no slow server.
        self._paced = not shared and not location.label.startswith(("sqlite", "memory"))
        on_sql = isinstance(location, SqlLocation)
        self._on_redis = isinstance(location, RedisLocation)
        self._timeout = QUICK_ON_SHARED_SQL if shared and on_sql else QUICK
        self._expire_at, self._warner = SharedNumber(), SharedNumber()
        self._expire()

    @cached_property
    def store(self) -> Store:
        """For callers who would rather wait, and want an error."""
        return self.location.open(self.namespace, PATIENT)

    @cached_property
    def quick(self) -> Store:
        return self.location.open(self.namespace, self._timeout)

    @property
    def down(self) -> bool:
        return bool(self._retry_at.value)

    @property
    def is_catching_up(self) -> bool:
        """It is back from an outage, and other hosts may have yet to replay their spools."""
        return bool(self._back_at.value) and time.monotonic() - self._back_at.value < PAUSE

    @property
    def slow(self) -> bool:
        """It answers, but tasks leave it alone."""
        return self._pace.slow

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """For work that no task waits for, and so goes on using a journal that is slow."""
        reset = _in_background.set(True)
        try:
            yield
        finally:
            _in_background.reset(reset)

    def ask(self, call: Callable[[Store], T], probe: bool = False, reads: bool = False) -> T | None:
        """``None`` if the journal is down or slow, or the call fails. A ``probe`` always tries.

        ``reads`` says that the call writes nothing, so it needs no write lock.
        """
        return self._ask(call, probe, reads, again=self._on_redis)

    def _ask(self, call: Callable[[Store], T], probe: bool, reads: bool, again: bool) -> T | None:
        retry_at, began = self._retry_at.value, time.monotonic()
        waits, slow = probe or _in_background.get(), self._pace.slow
        try:
            self._expire()
            if (began < retry_at and not probe) or (slow and not waits) or self.is_locked(reads):
                return None
            if retry_at and not probe:
                self._pause()
            # A connect or a first statement is several round trips with no answer between.
            answer = call(self.store if slow else self.quick)
        except JournalUnavailable as error:
            if again and time.monotonic() - began > FROZEN:
                # Its step may have been given up meanwhile, which only the journal can say.
                return self._ask(call, probe, reads, again=False)
            # A try that began during an outage must not start another once that is over.
            if self.down or not retry_at:
                self._went_down(error)
            if self._paced and probe:
                self._pace.saw(time.monotonic() - began, heartbeat=True)
            return None
        except _CELERYS:
            raise
        except Exception as error:
            self._failed.give(error)
            return None
        if retry_at and self.down:
            self._retry_at.set(0)
            self._back_at.set(time.monotonic())
            logger.info("The journal at %s is back.", self.location.label)
        if self._paced:
            self._pace.saw(time.monotonic() - began, heartbeat=probe)
        return answer

    def recheck(self) -> None:
        """Ends the pause after an outage at once, if the journal is back."""
        if self.down:
            self.ask(lambda store: store.now(), probe=True)

    def is_locked(self, reads: bool = False) -> bool:
        place = self.location
        return isinstance(place, DjangoSqliteLocation) and not reads and place.locked_by_caller()

    def _expire(self) -> None:
        if time.monotonic() >= self._expire_at.value:
            self._expire_at.set(time.monotonic() + EXPIRE_EVERY)
            spool.expire()

    def _pause(self) -> None:
        self._retry_at.set(time.monotonic() + PAUSE)

    def _went_down(self, error: JournalUnavailable) -> None:
        known = self.down
        self._pause()
        if known:
            return
        # Calls that began together give up together. The last to sign warns for all.
        self._warner.set(signed := threading.get_native_id())
        time.sleep(0.01)
        if self._warner.value != signed:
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
        """Spools writes until the journal is back."""
        try:
            self.spool.put(writes)
        except _CELERYS:
            raise
        except Exception as error:
            self._lost.give(error)

    def replay(self, stopping: Callable[[], bool] = bool) -> bool:
        """Sends what was spooled. False if some is left. The next sweep finishes what this ends."""
        files, began = self.spool.files(), time.monotonic()
        if not files:
            return True

        def enough() -> bool:
            return stopping() or (self.slow and time.monotonic() - began > ROUND)

        def send_all(attempts: list[tuple[Path, list[Write]]]) -> bool:
            for file, writes in attempts:
                if enough():
                    return False
                try:
                    send(self.store, writes)
                except JournalUnavailable:
                    raise
                except Exception as error:
                    self._lost.give(error)
                file.unlink(missing_ok=True)
            return True

        while files:
            size = WINDOW if self.slow else 1
            runs, files[:size] = self._by_run(files[:size]), []
            if len(runs) > 1:
                with ThreadPoolExecutor(LANES, "failwell_replay_lane") as lanes:
                    sent = list(lanes.map(send_all, runs))
            else:
                sent = list(map(send_all, runs))
            if not all(sent):
                return False
        self.spool.tidy()
        return True

    def _by_run(self, files: list[Path]) -> list[list[tuple[Path, list[Write]]]]:
        """One run's writes must stay in order."""
        runs: dict[str, list[tuple[Path, list[Write]]]] = {}
        for file in files:
            try:
                writes = spool.read(file)
                runs.setdefault(str(writes[-1].run), []).append((file, writes))
            except FileNotFoundError:
                pass  # Its step has closed, or another worker has sent it.
            except OSError as error:
                self._failed.give(error)
            except ValueError as error:
                self._lost.give(error)
                file.unlink(missing_ok=True)
        return list(runs.values())

    def disconnect(self) -> None:
        self._pace.stop()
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
