"""How many of a server's connections the journal may keep, and whose turn it is when none.

A connection is kept only while the server has one free for every task that its workers may run at
once, and a margin. Otherwise a host's processes take turns at opening one for a moment. They share
the last count and the turn through two small files, and without those each goes by itself.
"""

import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from failwell.core.ticket import digest, fresh
from failwell.errors import JournalUnavailable
from failwell.store.shared import private_folder, user
from failwell.store.sql.session import Database, Session

#: For the rest of the app: so many connections, or a fifth of the limit if that is more.
MARGIN = 16
#: In seconds: how old a count may be before it is made again, and before it means nothing.
RECOUNT, FORGET = 1.0, 10.0
#: In seconds: how often a connection that is kept reads the others' count.
_GLANCE = 0.1
#: In seconds. A turn that shows no progress for so long is a dead or frozen process's.
STALLED = 0.4

_PACKED = struct.Struct("qqd")
_UNLIMITED = 2**31


class Count(NamedTuple):
    #: Free connections, beyond the margin and the slots.
    spare: int = 0
    #: How many tasks the live workers may run at once.
    slots: int = 0
    at: float = 0.0

    @property
    def age(self) -> float:
        return abs(time.time() - self.at)


#: This process's latest count for each database.
_counts: dict[str, Count] = {}


class Room:
    def __init__(self, database: Database) -> None:
        where = ("host", "hostaddr", "port", "dbname", "user", "service")
        options = database.options
        more = [options[part] for part in ("unix_socket", "database", "db") if part in options]
        self._name = digest(*map(options.get, where), *more)
        self._next_glance = 0.0

    def _file(self, kind: str) -> Path:
        return private_folder(f"failwell_{digest(user())}", create=True) / f"{self._name}.{kind}"

    @property
    def _latest(self) -> Count:
        count = _counts.get(self._name, Count())
        if count.age > RECOUNT / 4:
            with suppress(OSError, struct.error):
                shared = Count(*_PACKED.unpack(self._file("count").read_bytes()))
                count = _counts[self._name] = min(count, shared, key=lambda one: one.age)
        return count

    def allows(self, new: bool) -> bool:
        """Whether one may be kept. The gap keeps those passing through from putting others out."""
        count = self._latest
        return count.spare >= (2 if new else 0) and count.age < FORGET

    @property
    def ample(self) -> bool:
        """Whether every process may connect at once."""
        count = self._latest
        return count.spare >= count.slots + MARGIN and count.age < FORGET

    def keeps(self, session: Session, new: bool) -> bool:
        """Whether a connection that has done its work may stay open."""
        if not new and time.monotonic() < self._next_glance:
            return True
        count = self._latest
        if count.age > RECOUNT or (new and count.spare >= 0):
            self._count(session)
        self._next_glance = time.monotonic() + _GLANCE
        return self.allows(new)

    def _count(self, session: Session) -> None:
        free, slots, driver = _UNLIMITED, 0, session.database.driver
        # A pooler's clients are not the server's, and some servers keep their numbers private.
        if session.direct:
            with suppress(driver.ProgrammingError, driver.NotSupportedError):
                free, slots = session.headroom(MARGIN)
        count = _counts[self._name] = Count(free - slots, slots, time.time())
        with suppress(OSError):
            file = self._file("count")
            file.touch()
            with file.open("r+b") as shared:  # Never emptied, since others are reading it.
                shared.write(_PACKED.pack(*count))

    def take_turn(self, wanted: Callable[[], bool], heard: Callable[[], None]) -> "Turn | None":
        """Waits for as long as it is ``wanted``. Calls ``heard`` as the server answers others."""
        with suppress(OSError):
            turn = Turn(self._file("turn"), self._file("count"))
            began = moved = time.monotonic()
            held, answered, broke = _stamp(turn.file), _stamp(turn.answered), False
            while not self.ample:
                if turn.take():
                    return turn
                if not wanted():
                    raise JournalUnavailable("no connection is free")
                # Those who have waited long look more often, and so get ahead.
                time.sleep(0.01 if time.monotonic() - began < 0.5 else 0.002)
                if answered != (answered := _stamp(turn.answered)):
                    heard()
                if held != (held := _stamp(turn.file)):
                    moved = time.monotonic()
                elif time.monotonic() - moved > STALLED:
                    turn.file.unlink(missing_ok=True)
                    if not broke:
                        broke = True
                        heard()  # The silence so far may not have been the server's.
        return None


class Turn:
    """Not a lock of the system's, which a frozen process would keep and a forked one inherit."""

    def __init__(self, file: Path, answered: Path) -> None:
        self.file, self.answered = file, answered
        self._mark = fresh().encode()
        self.taken = 0.0

    def take(self) -> bool:
        with suppress(FileExistsError), self.file.open("xb") as file:
            file.write(self._mark)
            self.taken = time.monotonic()
        return bool(self.taken)

    def show_progress(self) -> None:
        with suppress(OSError):
            os.utime(self.file)
            os.utime(self.answered)

    def end(self, answered: bool) -> None:
        if answered:
            self.show_progress()
        with suppress(OSError):
            if self.file.read_bytes() == self._mark:
                self.file.unlink()


def _stamp(file: Path) -> int | None:
    with suppress(FileNotFoundError):
        return file.stat().st_mtime_ns
    return None
