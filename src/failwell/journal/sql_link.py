"""Who gets a SQL connection when, and how long they wait for an answer."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from failwell.errors import JournalUnavailable
from failwell.journal.sql_session import Database, Session

T = TypeVar("T")

#: The most connections that one store opens to PostgreSQL.
CONNECTIONS = 8
#: In seconds, where the URL has no ``timeout``.
SQLITE_TIMEOUT = 30
#: A wait is counted in parts, so that time for which this process stood still counts as one.
_PARTS = 8

# SQLite keeps its locks in the process's memory, so a child that is forked during a transaction
# would find the file locked for ever.
_sqlite_turn = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_sqlite_turn.acquire,
        after_in_parent=_sqlite_turn.release,
        after_in_child=_sqlite_turn.release,
    )


class Link:
    """Safe across threads and forks."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        database = self.database = Database(sa.make_url(url), options)
        self._pool = (
            _PostgresPool(database, timeout) if database.postgres else _SqlitePool(database)
        )

    def run(self, work: Callable[[Session], T]) -> T:
        """``work`` must be safe to repeat."""
        return self._pool.run(work)

    def disconnect(self) -> None:
        self._pool.disconnect()


class _SqlitePool:
    """One connection. A busy file is no outage, so only SQLite's own timeout applies."""

    def __init__(self, database: Database) -> None:
        database.options.setdefault("timeout", SQLITE_TIMEOUT)
        database.options |= {"check_same_thread": False, "isolation_level": None}
        self._session, self._pid = Session(database), os.getpid()

    def run(self, work: Callable[[Session], T]) -> T:
        with _sqlite_turn:
            if self._pid != os.getpid():
                self.disconnect()
                self._pid = os.getpid()
            return self._session.run(work, again=lambda error: "locked" not in str(error))

    def disconnect(self) -> None:
        with _sqlite_turn:
            self._session.close()


class _Runner:
    """A connection with a thread of its own, because the drivers have no read timeout."""

    def __init__(self, database: Database, idle: "queue.LifoQueue[_Runner]") -> None:
        self.session, self._idle = Session(database), idle
        self._jobs: queue.SimpleQueue[Any] | None = None
        #: Where the job in hand is answered; ``None`` once nobody waits for it.
        self._reply: queue.SimpleQueue[Any] | None = None

    def start(self, work: Callable[[Session], Any]) -> "queue.SimpleQueue[Any]":
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            # A daemon: an executor's thread would keep the process from exiting.
            threading.Thread(target=self._serve, args=(self._jobs,), daemon=True).start()
        reply = self._reply = queue.SimpleQueue()
        self._jobs.put((work, reply))
        return reply

    def _serve(self, jobs: "queue.SimpleQueue[Any]") -> None:
        while job := jobs.get():
            work, reply = job
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = self.session.run(work, again=lambda _: self._reply is not None), None
            except BaseException as error:
                outcome = None, error
            self._reply = None
            self._idle.put(self)
            reply.put(outcome)

    def abandon(self, reply: "queue.SimpleQueue[Any]") -> None:
        """Frees the thread from a silent server. One that is still setting up is left to finish."""
        if self._reply is not reply:
            return
        self._reply, session = None, self.session
        with suppress(OSError, AttributeError, session.database.driver.Error):
            if session.ready:
                with socket.socket(fileno=socket.dup(session.connection.fileno())) as line:
                    line.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        jobs, self._jobs = self._jobs, None
        if jobs is not None:
            jobs.put(None)
        self.session.close()


class _PostgresPool:
    """Gives up when the server has been silent for ``timeout``, however long the work takes."""

    def __init__(self, database: Database, timeout: float) -> None:
        database.options.setdefault("connect_timeout", 10)
        database.options.setdefault("client_encoding", "utf8")
        self.database, self._timeout = database, timeout
        self._start_process()

    def _start_process(self) -> None:
        """Both drivers leave a connection open when a forked child drops its copy."""
        self._idle: queue.LifoQueue[_Runner] = queue.LifoQueue()
        self._runners = [_Runner(self.database, self._idle) for _ in range(CONNECTIONS)]
        for runner in self._runners:
            self._idle.put(runner)
        self._pid = os.getpid()

    def run(self, work: Callable[[Session], T]) -> T:
        if self._pid != os.getpid():
            self._start_process()
        runner = self._wait(self._idle, self._runners)
        reply = runner.start(work)
        try:
            result, error = self._wait(reply, [runner])
        except JournalUnavailable:
            runner.abandon(reply)
            raise
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def _wait(self, source: Any, runners: list[_Runner]) -> Any:
        silent, heard = 0, None
        while silent < _PARTS:
            try:
                return source.get(timeout=self._timeout / _PARTS)
            except queue.Empty:
                before, heard = heard, sum(runner.session.answers for runner in runners)
                silent = silent + 1 if heard == before else 1
        raise JournalUnavailable(f"no answer in {self._timeout:g} s")

    def disconnect(self) -> None:
        if self._pid != os.getpid():
            self._start_process()
        idle = []
        with suppress(queue.Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for runner in idle:
            runner.stop()
            self._idle.put(runner)
