"""A connection to MySQL or MariaDB, through any driver.

Texts and blobs travel as hexadecimal and are stored as bytes. So nothing depends on a character
set, a collation, or on how the driver and the server escape.
"""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa

from failwell.core.records import FORMAT
from failwell.store.sql.schema import metadata, notes
from failwell.store.sql.session import Session, Values

T = TypeVar("T")

_DUPLICATE, _NO_TABLE, _LOCK_TIMEOUT, _DEADLOCK = 1062, 1146, 1205, 1213
#: How often work is begun that meets a deadlock, or waits a second for a lock.
_TRIES = 12
#: In bytes. The longest index, ``space``, ``tag``, ``at`` and ``run``, must fit InnoDB's 3,072.
_KEY_SIZES = {"space": 300, "kind": 30, "run": 1300, "id": 1400, "tag": 1400, "name": 1400}

_SETTINGS = """
    SET autocommit = 1, sql_safe_updates = 0, innodb_lock_wait_timeout = 1,
        sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,PIPES_AS_CONCAT'"""
# A worker that is paused inside a transaction must not keep its locks for ever.
_BEGIN = "SET autocommit = 0, wait_timeout = 5"
_COMMIT = "SET autocommit = 1, wait_timeout = DEFAULT"


class Routine(str):
    """Several statements, where the other databases have the text of one."""

    run: Callable[["MysqlSession", Mapping[str, object]], list[Values]]

    @classmethod
    def of(cls, run: Callable[["MysqlSession", Mapping[str, object]], list[Values]]) -> "Routine":
        routine = cls(run.__name__)
        routine.run = run
        return routine


def _code(error: Exception) -> object:
    return getattr(error, "errno", None) or next(iter(error.args), None)


def _names_in(text: str) -> set[str]:
    return set(re.findall(r"%\((\w+)\)s", text))


def _text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes | bytearray) else value


def _definition(table: sa.Table) -> str:
    parts = []
    for column in table.columns:
        kind = "LONGBLOB" if isinstance(column.type, sa.Text | sa.LargeBinary) else "BIGINT"
        if column.primary_key:
            # A note's name may be a run's and a step's together.
            size = 2700 if column is notes.c.name else _KEY_SIZES[column.name]
            kind = f"VARBINARY({size})"
        parts += [f"`{column.name}` {kind}"]
    parts += [f"PRIMARY KEY ({', '.join(table.primary_key.columns.keys())})"]
    parts += [f"KEY {one.name} ({', '.join(one.columns.keys())})" for one in table.indexes]
    options = "ENGINE = InnoDB ROW_FORMAT = DYNAMIC"
    return f"CREATE TABLE IF NOT EXISTS {table.name} ({', '.join(parts)}) {options}"


class MysqlSession(Session):
    #: In bytes: the most that the server takes in one statement or value.
    packet = 2**20
    #: How many of the session's variables hold a value.
    _staged = 0
    _cursor: Any

    def run(self, work: Callable[[Session], T], again: Callable[[Exception], bool]) -> T:
        return super().run(lambda db: self._insist(lambda: work(db), again), again)

    def _insist(self, work: Callable[[], T], again: Callable[[Exception], bool] = bool) -> T:
        """InnoDB has deadlocks that no order of writes avoids, as between a row and its index."""
        for tried in range(_TRIES):
            try:
                return work()
            except self.database.driver.Error as error:
                if _code(error) not in (_DEADLOCK, _LOCK_TIMEOUT) or not again(error):
                    raise
            time.sleep(random.uniform(0, 0.002 * tried))
        return work()

    def ask(self, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        if isinstance(statement, Routine):
            return statement.run(self, parameters)
        return self.rows(self.render(statement, parameters))

    ask_afresh = ask

    def changes(self, statement: str, parameters: Mapping[str, object]) -> bool:
        """Whether it wrote a row. It must alter any that it finds, as drivers count either."""
        try:
            self.ask(statement, parameters)
        except self.database.driver.Error as error:
            if _code(error) != _DUPLICATE:
                raise
            return False
        return bool(self._cursor.rowcount > 0)

    def render(self, statement: str, parameters: Mapping[str, object]) -> str:
        return self._fill(self.database.text(statement), parameters)

    def _fill(self, text: str, parameters: Mapping[str, object]) -> str:
        return text % {name: self._literal(parameters[name]) for name in _names_in(text)}

    def _literal(self, value: object) -> str:
        """A list is given in brackets. A large value goes ahead in parts, to a variable."""
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self._literal, value or [None]))})"
        if value is None or isinstance(value, int | float):
            return "NULL" if value is None else str(+value)
        data = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
        part = self.packet // 16
        if len(data) <= part:
            return f"X'{data.hex()}'"
        self._check_size(len(data))
        self._staged += 1
        name = f"@failwell{self._staged}"
        for start in range(0, len(data), 4 * part):
            before = name if start else "X''"
            self.raw(f"SET {name} = CONCAT({before}, X'{data[start : start + 4 * part].hex()}')")
        return name

    def _check_size(self, size: int) -> None:
        # The server would close the connection, which would look like an outage.
        if size > self.packet - 1024:
            raise ValueError(
                f"The journal refused a record of {size:,} bytes: raise the database's "
                f"max_allowed_packet, which is {self.packet:,}."
            )

    def raw(self, text: str) -> list[Values]:
        self._check_size(len(text))
        cursor = self._cursor
        cursor.execute(text)
        self.answers += 1
        return cursor.fetchall() if cursor.description else []

    def rows(self, text: str) -> list[Values]:
        return [tuple(map(_text, row)) for row in self.raw(text)]

    def _send(self, text: str, *parameters: Mapping[str, object]) -> list[Values]:
        return self.rows(self._fill(text, *parameters) if parameters else text)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.raw(_BEGIN)
            self.in_transaction = True
            yield
            freed = "".join(f", @failwell{n + 1} = NULL" for n in range(self._staged))
            self.raw(_COMMIT + freed)
            self._staged = 0
        except BaseException:
            try:
                self.raw("ROLLBACK")
                self.raw(_COMMIT)
            except self.database.driver.Error:
                self.close()
            raise
        finally:
            self.in_transaction = False

    def headroom(self, margin: int) -> tuple[int, int]:
        [(most, own)] = self.raw("SELECT @@max_connections, @@max_user_connections")
        [(_, used)] = self.rows("SHOW GLOBAL STATUS LIKE 'Threads_connected'")
        limits = [(most, int(used))]
        if own > 0:
            users = "information_schema.processlist WHERE user = substring_index(user(), '@', 1)"
            limits += [(own, self.raw(f"SELECT count(*) FROM {users}")[0][0])]
        # Through the namespaces, so that the tombstones are not read.
        workers = self.rows(f"""
            SELECT value FROM (SELECT DISTINCT space FROM failwell_notes) AS spaces
            STRAIGHT_JOIN failwell_notes AS notes ON notes.space = spaces.space
            WHERE kind = 'worker' AND number > {self.sql.clock}""")
        slots = sum(map(int, re.findall(r'"slots"\W+(\d{1,6})', str(workers))))
        return min(most - used - max(margin, most // 5) for most, used in limits), slots

    def _set_up(self) -> None:
        self.raw(_SETTINGS)
        # The default would hide what others commit, and lock the gaps between rows.
        self.raw("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        [(self.packet, number)] = self.raw("SELECT @@max_allowed_packet, connection_id()")
        # A proxy makes up the number that it announces.
        announced = getattr(self.connection, "connection_id", None) or self.connection.thread_id()
        self.direct = number == announced
        self._insist(self._create_tables)

    def _create_tables(self) -> None:
        """No transaction covers this, so each step can be repeated, and the last shows all done."""
        try:
            if self.ask(self.sql.format, {})[0][0] is not None:
                return
        except self.database.driver.Error as error:
            if _code(error) != _NO_TABLE:
                raise
            for table in sorted(metadata.sorted_tables, key=lambda one: one is notes):
                self.raw(_definition(table))
        self.changes(self.sql.set_format, {"format": FORMAT})
