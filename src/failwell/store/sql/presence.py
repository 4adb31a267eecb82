"""A worker's presence in SQL: a session's lock on a server, and a file's lock beside SQLite."""

import os
from abc import abstractmethod
from contextlib import suppress

import sqlalchemy as sa

from failwell.core.records import dump
from failwell.core.ticket import digest
from failwell.errors import JournalUnavailable
from failwell.store.presence import KEPT_FOR, Presence
from failwell.store.sql.link import session_on
from failwell.store.sql.room import Room
from failwell.store.sql.schema import notes
from failwell.store.sql.session import Session
from failwell.store.sql.store import SqlStore


def _lock_number(worker_id: str) -> int:
    return int(digest("present", worker_id, size=7), 16)


class _SqlPresence(Presence):
    def __init__(self, worker_id: str, store: SqlStore) -> None:
        super().__init__(worker_id)
        self._store = store
        self._own = sa.and_(notes.c.space == store.space, notes.c.kind == "present")

    def _value(self, query: sa.ClauseElement) -> object:
        rows = self._store.link.run(lambda db: db.execute(query))
        return rows[0][0] if rows else ""

    def _read(self, name: str) -> str:
        return str(self._value(sa.select(notes.c.value).where(self._own, notes.c.name == name)))

    def _write(self, name: str, value: str) -> None:
        store = self._store
        note = {"kind": "present", "name": name, "value": value, "later": KEPT_FOR * 1000}

        def work(db: Session) -> None:
            db.execute(notes.delete().where(self._own, notes.c.number <= store.clock))
            db.ask(db.sql.alone("notes"), {"space": store.space, "notes": dump([note])})

        store.link.run(work)


class _ServerPresence(_SqlPresence):
    def __init__(self, worker_id: str, store: SqlStore) -> None:
        super().__init__(worker_id, store)
        self._line, self._room = session_on(store.link.database), Room(store.link.database)

    def _has_room(self) -> bool:
        self._store.now()  # Makes a count if the last is old, which would read as no room.
        return self._room.allows(new=not self._line.ready)

    def close(self) -> None:
        self._line.close()

    @abstractmethod
    def _lock(self, db: Session) -> bool:
        """The session must also outlast any limit on idleness, as its worker may be frozen."""

    def _connect(self) -> bool:
        # A pooler lends its session to others.
        if not (held := self._line.run(lambda db: db.direct and self._lock(db), lambda _: False)):
            self.close()
        return held

    def _answers(self) -> bool:
        with suppress(JournalUnavailable):
            return bool(self._line.run(lambda db: db.execute(sa.select(1)), again=lambda _: False))
        return False


class PostgresPresence(_ServerPresence):
    def _lock(self, db: Session) -> bool:
        idle = "pg_settings WHERE name = 'idle_session_timeout'"
        db.execute(sa.text(f"SELECT set_config(name, '0', false) FROM {idle}"))
        db.execute(sa.select(sa.func.pg_advisory_lock(_lock_number(self.worker_id))))
        return True

    def _is_connected(self, worker_id: str) -> bool:
        free = sa.func.pg_try_advisory_xact_lock_shared(_lock_number(worker_id))
        return not self._value(sa.select(free))

    def _server_start(self) -> str:
        return str(self._value(sa.select(sa.extract("epoch", sa.func.pg_postmaster_start_time()))))


class MysqlPresence(_ServerPresence):
    # All but the last 24 bits of such a number are the server's id and the time of its start.
    _START = sa.text("SELECT concat(uuid_short() >> 24, '@', @@hostname)")

    def _name(self, worker_id: str) -> sa.ColumnElement[str]:
        return sa.literal_column(f"'failwell:{_lock_number(worker_id):x}'")

    def _lock(self, db: Session) -> bool:
        # A lock is known only to one node of a cluster, and the next call may reach another.
        galera = db.execute(sa.text("SHOW VARIABLES LIKE 'wsrep_on'")) == [("wsrep_on", "ON")]
        if galera or db.execute(self._START) != [(self._server_start(),)]:
            return False
        db.execute(sa.text(f"SET wait_timeout = {2**31 // 1000}"))
        return db.execute(sa.select(sa.func.get_lock(self._name(self.worker_id), 0))) == [(1,)]

    def _is_connected(self, worker_id: str) -> bool:
        return not self._value(sa.select(sa.func.is_free_lock(self._name(worker_id))))

    def _server_start(self) -> str:
        return str(self._value(self._START))


class SqlitePresence(_SqlPresence):
    """Each worker locks one byte of an empty file. Forks do not inherit such a lock."""

    def __init__(self, worker_id: str, store: SqlStore, database: str) -> None:
        super().__init__(worker_id, store)
        self._path = f"{database}-failwell"
        self._file: int | None = None

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _lock(self, command: int, worker_id: str) -> bool:
        assert self._file is not None
        try:
            os.lseek(self._file, _lock_number(worker_id) % 2**31, os.SEEK_SET)
            os.lockf(self._file, command, 1)
        except OSError:
            return False
        return True

    def _connect(self) -> bool:
        try:
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return False
        if not (held := self._lock(os.F_TLOCK, self.worker_id)):
            self.close()
        return held

    def _answers(self) -> bool:
        # A publisher in this process lets go of all its locks when it closes the file.
        return self._lock(os.F_TLOCK, self.worker_id)

    def _is_connected(self, worker_id: str) -> bool:
        if self._file is None or worker_id == self.worker_id:
            return self._file is not None
        return not self._lock(os.F_TEST, worker_id)

    def _server_start(self) -> str:
        return ""
