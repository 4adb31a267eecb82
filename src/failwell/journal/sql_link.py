"""Transactions on PostgreSQL or SQLite, with the tables in place and a limit on the wait."""

import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.journal.sql_schema import metadata, notes
from failwell.model.records import FORMAT

T = TypeVar("T")

_SETUP_LOCK = 0x6661696C77656C6C
_SQLITE_TIMEOUT = 30


class Link:
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self._url, self._options, self._timeout = sa.make_url(url), options, timeout
        self.postgres = self._url.get_backend_name() == "postgresql"
        self.insert: Any = postgresql.insert if self.postgres else sqlite.insert
        self.clock: Any = sa.literal_column(
            "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)"
            if self.postgres
            else "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
        )
        self._ready = False
        self._engine = self._create_engine()
        self._start_process()

    def _start_process(self) -> None:
        self._pid = os.getpid()
        self._runners: list[queue.SimpleQueue[Any]] = []
        self._one_at_a_time = threading.RLock()

    def _create_engine(self) -> sa.Engine:
        connect = dict(self._options)
        if self.postgres:
            connect.setdefault("connect_timeout", 5)
            if self._url.get_driver_name() == "psycopg":
                # A pooler in transaction mode cannot keep prepared statements.
                connect.setdefault("prepare_threshold", None)
            return sa.create_engine(
                self._url, connect_args=connect, pool_size=3, max_overflow=7, hide_parameters=True
            )
        if "timeout" not in self._url.query:
            connect.setdefault("timeout", _SQLITE_TIMEOUT)
        connect |= {"check_same_thread": False, "isolation_level": None}
        return sa.create_engine(
            self._url, connect_args=connect, poolclass=sa.StaticPool, hide_parameters=True
        )

    def run(self, work: Callable[[sa.Connection], T], write: bool = True) -> T:
        """Runs ``work`` in a transaction of its own. It must be safe to repeat."""
        if self._pid != os.getpid():
            self._engine.dispose(close=False)
            self._start_process()
        try:
            if not self.postgres:
                # A busy file is no outage, so only SQLite's own timeout applies.
                with self._one_at_a_time:
                    return self._transact(work, write)
            patience = self._timeout if self._ready else max(self._timeout, 0.95)
            return self._within(patience, lambda: self._transact_twice(work, write))
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = getattr(error, "orig", error)
            first_line = str(cause).strip().partition("\n")[0]
            if isinstance(error, sa.exc.DataError):
                raise ValueError(f"The journal refused a record: {first_line}") from error
            self._ready = self._ready and not isinstance(error, sa.exc.ProgrammingError)
            raise JournalUnavailable(f"{type(cause).__name__}: {first_line}") from error

    def _transact_twice(self, work: Callable[[sa.Connection], T], write: bool) -> T:
        try:
            return self._transact(work, write)
        except sa.exc.DBAPIError as error:
            if not error.connection_invalidated and "deadlock" not in str(error.orig):
                raise
        return self._transact(work, write)

    def _transact(self, work: Callable[[sa.Connection], T], write: bool) -> T:
        if not self._ready:
            self._set_up()
        with self._engine.begin() as connection:
            if not self.postgres:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            return work(connection)

    def _set_up(self) -> None:
        with self._engine.begin() as connection:
            if not sa.inspect(connection).has_table(notes.name):
                # Many workers may get here at once.
                connection.exec_driver_sql(
                    f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})"
                    if self.postgres
                    else "BEGIN IMMEDIATE"
                )
                for table in metadata.sorted_tables:
                    connection.execute(sa.schema.CreateTable(table, if_not_exists=True))
                    for index in table.indexes:
                        connection.execute(sa.schema.CreateIndex(index, if_not_exists=True))
                row = {"space": "", "kind": "format", "name": "", "number": FORMAT}
                connection.execute(self.insert(notes).on_conflict_do_nothing(), row)
            self.check_format(connection)
        self._ready = True

    def check_format(self, connection: sa.Connection) -> None:
        where = (notes.c.space == "", notes.c.kind == "format")
        found = connection.scalar(sa.select(notes.c.number).where(*where))
        if found not in (None, FORMAT):
            self._ready = False
            raise JournalTooNew.of(found, FORMAT)

    def _within(self, seconds: float, call: Callable[[], T]) -> T:
        """The drivers have no read timeout, so a frozen server is waited for in another thread.

        The threads are daemons: an executor's would keep the process from exiting.
        """
        try:
            jobs = self._runners.pop()
        except IndexError:
            jobs = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(jobs,), daemon=True).start()
        future: Future[T] = Future()
        jobs.put((call, future))
        try:
            return future.result(seconds)
        except FutureTimeout:
            raise JournalUnavailable(f"no answer in {seconds:g} s") from None

    def _serve(self, jobs: "queue.SimpleQueue[Any]") -> None:
        while job := jobs.get():
            call, future = job
            try:
                result = call()
            except BaseException as error:
                self._runners.append(jobs)
                future.set_exception(error)
            else:
                self._runners.append(jobs)
                future.set_result(result)

    def disconnect(self) -> None:
        runners, self._runners = self._runners, []
        for jobs in runners:
            jobs.put(None)
        self._engine.dispose()
        self._ready = False
