"""Who gets a SQL connection when, and how long they wait for an answer."""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar, cast

import sqlalchemy as sa

from failwell.errors import JournalUnavailable
from failwell.store.login import Login
from failwell.store.sql.mysql.session import MysqlSession
from failwell.store.sql.mysql.statements import MysqlStatements
from failwell.store.sql.postgres import PostgresSession
from failwell.store.sql.room import Room, Turn
from failwell.store.sql.session import Database, Session
from failwell.store.sql.statements import Statements

T = TypeVar("T")
_Work = Callable[[Session], object]
#: Gets the work's result, or what it raised.
_Reply = queue.SimpleQueue[tuple[object, BaseException | None]]
_Job = tuple[_Work, _Reply]

#: The most connections that one store opens to a server.
CONNECTIONS = 8
#: A wait is counted in parts, so that time for which this process stood still counts as one.
_PARTS = 8
#: In seconds: how often an idle connection looks whether the app needs it.
_LOOK = 0.25
#: In seconds: how long a turn waits for the next call, and how long it goes on taking calls.
_LINGER, _TURN = 0.002, 0.05

# SQLite keeps its locks in the process's memory, so a child that is forked during a transaction
# would find the file locked for ever.
_sqlite_turn = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_sqlite_turn.acquire,
        after_in_parent=_sqlite_turn.release,
        after_in_child=_sqlite_turn.release,
    )


def session_on(database: Database) -> Session:
    """On a server."""
    return PostgresSession(database) if database.postgres else MysqlSession(database)


class SqlConnections:
    """Safe across threads and forks."""

    def __init__(
        self, url: str, options: Mapping[str, object], timeout: float, login: Login | None = None
    ) -> None:
        mysql = url.startswith(("mysql", "mariadb"))
        sql = MysqlStatements() if mysql else Statements(postgres=url.startswith("postgresql"))
        database = self.database = Database(sa.make_url(url), options, login or Login(), sql)
        self._pool = _SqlitePool(database) if sql.one_writer else _ServerPool(database, timeout)

    def run(self, work: Callable[[Session], T]) -> T:
        """``work`` must be safe to repeat."""
        return self._pool.run(work)

    def disconnect(self) -> None:
        self._pool.disconnect()


class _SqlitePool:
    """One connection. A busy file is no outage, so only SQLite's own timeout applies."""

    def __init__(self, database: Database) -> None:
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
    """A connection with a thread of its own, since no driver's timeout measures silence."""

    def __init__(self, database: Database, idle: "queue.LifoQueue[_Runner]") -> None:
        self.session, self._idle, self._room = session_on(database), idle, Room(database)
        #: Held while its connection is one that it may not keep.
        self._turn: Turn | None = None
        self._kept = False
        #: Answers to others while it waited for its turn, and its own that it has shown them.
        self._overheard = self._shown = 0
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        #: Where the job in hand is answered; ``None`` once nobody waits for it.
        self._reply: _Reply | None = None

    def start(self, work: _Work) -> _Reply:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            # A daemon: an executor's thread would keep the process from exiting.
            threading.Thread(target=self._serve, args=(self._jobs,), daemon=True).start()
        reply = self._reply = _Reply()
        self._jobs.put((work, reply))
        return reply

    def _serve(self, jobs: queue.SimpleQueue[_Job | None]) -> None:
        while job := self._next(jobs):
            work, reply = job
            outcome: tuple[object, BaseException | None]
            try:
                outcome = self._run(work), None
            except BaseException as error:
                outcome = None, error
            self._reply = None
            self._idle.put(self)
            reply.put(outcome)
        self._let_go()

    def _next(self, jobs: queue.SimpleQueue[_Job | None]) -> _Job | None:
        while self.session.ready:
            with suppress(queue.Empty):
                return jobs.get(timeout=_LOOK if self._kept else _LINGER)
            if not (self._kept and self._room.allows(new=False)):
                self._let_go()
        return jobs.get()

    def _run(self, work: _Work) -> object:
        session = self.session
        if new := not session.ready:
            self._shown = session.answers
            self._turn = self._room.take_turn(self._wanted, self._heard)
        try:
            return session.run(work, again=lambda _: self._wanted())
        finally:
            self._keep_or_let_go(new)

    def _keep_or_let_go(self, new: bool) -> None:
        """After the work, since a worker's first beat is what says how many it will need."""
        session = self.session
        if session.ready and (new or self._kept):
            self._kept = False
            try:
                self._kept = self._room.keeps(session, new)
            except session.database.driver.Error:
                session.close()
        if not session.ready:
            self._let_go()
        elif self._kept:
            self._end_turn(answered=True)
        elif not self._turn or time.monotonic() - self._turn.taken > _TURN:
            self._let_go()

    def _let_go(self) -> None:
        answered, self._kept = self.session.ready, False
        self.session.close()
        self._end_turn(answered)

    def _end_turn(self, answered: bool) -> None:
        turn, self._turn = self._turn, None
        if turn:
            turn.end(answered)

    def _wanted(self) -> bool:
        return self._reply is not None

    def _heard(self) -> None:
        self._overheard += 1

    def progress(self) -> int:
        """Goes up for as long as the server answers. Those who wait for the turn hear of it too."""
        answers, turn = self.session.answers, self._turn
        if turn and answers != self._shown:
            turn.show_progress()
        self._shown = answers
        return answers + self._overheard

    def abandon(self, reply: _Reply) -> None:
        """Frees the thread from a silent server. One that is still setting up is left to finish.

        So is one whose driver hides its socket, as MySQL's do. Those have a timeout of their own.
        """
        if self._reply is not reply:
            return
        self._reply, session = None, self.session
        with suppress(OSError, AttributeError, session.database.driver.Error):
            if session.ready:
                with socket.socket(fileno=socket.dup(session.connection.fileno())) as line:
                    line.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        """For good, and only while it is idle."""
        self.session.close()
        if self._jobs is not None:
            self._jobs.put(None)


#: Never used again, but mysqlclient would end the parent's session if a child dropped its copy.
_inherited: list[_Runner] = []


class _ServerPool:
    """Gives up when the server has been silent for ``timeout``, however long the work takes."""

    def __init__(self, database: Database, timeout: float) -> None:
        self.database, self._timeout = database, timeout
        self._runners: list[_Runner] = []
        self._start_process()

    def _start_process(self) -> None:
        _inherited.extend(self._runners)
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
        return cast(T, result)

    def _wait(self, source: queue.Queue[T] | queue.SimpleQueue[T], runners: list[_Runner]) -> T:
        parts = max(_PARTS, round(self._timeout * 10))
        silent, heard = 0, None
        while silent < parts:
            try:
                return source.get(timeout=self._timeout / parts)
            except queue.Empty:
                before, heard = heard, sum(runner.progress() for runner in runners)
                silent = silent + 1 if heard == before else 1
        raise JournalUnavailable(f"no answer in {self._timeout:g} s") from TimeoutError

    def disconnect(self) -> None:
        if self._pid != os.getpid():
            self._start_process()
        idle = []
        with suppress(queue.Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for runner in idle:
            runner.stop()
            fresh = self._runners[self._runners.index(runner)] = _Runner(self.database, self._idle)
            self._idle.put(fresh)
