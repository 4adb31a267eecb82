"""Connections to a database, with the tables in place.

SQLAlchemy compiles the statements and the driver runs them: an engine's own work on a statement
costs more than the server's.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.schema import CreateIndex, CreateTable

from failwell.core.records import FORMAT
from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.store.login import CONNECT_TIMEOUT, Login, for_connecting
from failwell.store.sql.schema import metadata
from failwell.store.sql.statements import Statements

T = TypeVar("T")
#: As the driver gives it.
Values = tuple[Any, ...]

# The drivers' options where the URL has none. Timeouts are in seconds.
_POSTGRES = {
    "connect_timeout": CONNECT_TIMEOUT,
    "client_encoding": "utf8",
    "fallback_application_name": "failwell",
}
_MYSQL = {"connect_timeout": CONNECT_TIMEOUT, "read_timeout": 15}
#: Only its latest releases know the other.
_MYSQL_CONNECTOR = {"connect_timeout": CONNECT_TIMEOUT}
SQLITE_TIMEOUT = 30


def check_format(found: object) -> None:
    if found not in (None, FORMAT):
        raise JournalTooNew.of(found, FORMAT)


class Compiled(NamedTuple):
    text: str
    parameters: Mapping[str, object]


Statement = sa.ClauseElement | Compiled


class Database:
    """What all connections to one database share."""

    def __init__(
        self, url: sa.URL, options: Mapping[str, object], login: Login, sql: Statements
    ) -> None:
        self.login, self.sql, self.postgres = login, sql, sql.postgres
        kind: Any = url.get_dialect()
        self.driver = kind.import_dbapi()
        self.args, given = kind(dbapi=self.driver).create_connect_args(url)
        self.dialect = kind(dbapi=self.driver, paramstyle="named" if sql.one_writer else "pyformat")
        self.options = for_connecting({**given, **options})
        if sql.one_writer:
            fixed = {"check_same_thread": False, "isolation_level": None}
            self.options = {"timeout": SQLITE_TIMEOUT, **self.options, **fixed}
        else:
            mysql = _MYSQL_CONNECTOR if kind.driver == "mysqlconnector" else _MYSQL
            self.options = {**(_POSTGRES if sql.postgres else mysql), **self.options}
        self.compiled: dict[str, str] = {}

    def connect(self) -> Any:
        """A refusal may mean that the app has a new password."""
        login = self.login
        if asked := bool(login.doubt):
            login.refresh()
        try:
            return self.driver.connect(*self.args, **{**self.options, **login.way.options})
        except self.driver.Error:
            if asked or not login.refresh():
                raise
        return self.driver.connect(*self.args, **{**self.options, **login.way.options})

    def text(self, statement: str) -> str:
        """With its parameters marked as the driver wants them."""
        if statement not in self.compiled:
            self.compiled[statement] = str(sa.text(statement).compile(dialect=self.dialect))
        return self.compiled[statement]

    def compile(self, statement: sa.ClauseElement) -> Compiled:
        compiled = statement.compile(
            dialect=self.dialect, compile_kwargs={"render_postcompile": True}
        )
        return Compiled(str(compiled), compiled.params or {})


class Session:
    """One connection, to SQLite unless a subclass says otherwise.

    Outside ``transaction`` each statement commits by itself.
    """

    def __init__(self, database: Database) -> None:
        self.database, self.sql = database, database.sql
        #: Goes up whenever the server answers.
        self.answers = 0
        self.connection: Any = None
        self.ready = self.in_transaction = False
        #: It leads to the server itself, and not to a pooler.
        self.direct = False
        self._cursor: Any = None

    def run(self, work: Callable[["Session"], T], again: Callable[[Exception], bool]) -> T:
        """``again`` says whether an error on a used connection is worth a new one."""
        driver, used = self.database.driver, self.ready
        try:
            if not self.ready:
                self._open()
            return work(self)
        except driver.Error as error:
            self.close()
            first_line = str(error).strip().partition("\n")[0]
            if isinstance(error, driver.DataError):
                raise ValueError(f"The journal refused a record: {first_line}") from None
            if not (used and again(error)):
                raise JournalUnavailable(f"{type(error).__name__}: {first_line}") from error
        except BaseException:
            if not self.ready:
                self.close()
            raise
        return self.run(work, again)

    def close(self) -> None:
        connection, self.connection, self.ready = self.connection, None, False
        if connection is not None:
            with suppress(self.database.driver.Error):
                connection.close()

    def ask(self, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        """Runs one of ``self.sql``'s statements."""
        return self._send(self.database.text(statement), parameters)

    def ask_often(self, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        """For one that every step sends, and whose answer is small."""
        return self.ask(statement, parameters)

    def ask_afresh(self, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        """For one whose best way to join depends on a table's size, so that no plan is kept."""
        return self._send(self.database.text(statement), parameters)

    def execute(self, statement: Statement) -> list[Values]:
        """Runs a Core statement, or one that ``Database.compile`` has made ready."""
        ready = statement if isinstance(statement, Compiled) else self.database.compile(statement)
        return self._send(*ready)

    def _send(self, text: str, *parameters: Mapping[str, object]) -> list[Values]:
        cursor = self._cursor
        cursor.execute(text, *parameters)
        self.answers += 1
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._send(self.sql.begin)
            self.in_transaction = True
            yield
            self._send("COMMIT")
        except BaseException:
            with suppress(self.database.driver.Error):
                self._send("ROLLBACK")
            raise
        finally:
            self.in_transaction = False

    def headroom(self, margin: int) -> tuple[int, int]:
        """The server's free connections beyond a margin, and how many tasks may run at once."""
        raise NotImplementedError

    def check_format(self) -> None:
        check_format(self.ask(self.sql.format, {})[0][0])

    def _open(self) -> None:
        try:
            self.connection = self.database.connect()
        except (OSError, RuntimeError, TypeError) as error:
            # PyMySQL's for a missing certificate, a missing package and an unknown option.
            raise JournalUnavailable(f"{type(error).__name__}: {error}") from error
        self.answers += 1
        self._cursor = self.connection.cursor()
        if self.sql.one_writer:
            self.connection.text_factory = lambda data: data.decode(errors="replace")
        self._set_up()
        self.check_format()
        self.ready = True

    def _set_up(self) -> None:
        while not self._send(self.sql.has_tables):
            self._create_tables()

    def _create_tables(self) -> None:
        """Many workers may get here at once."""
        with self.transaction():
            # Asking again and again, unlike waiting for the lock, shows that the server is there.
            if not self._send(self.sql.set_up_lock)[0][0]:
                time.sleep(0.05)
            elif not self._send(self.sql.has_tables):
                for table in metadata.sorted_tables:
                    parts: list[sa.ClauseElement] = [CreateTable(table, if_not_exists=True)]
                    parts += [CreateIndex(index, if_not_exists=True) for index in table.indexes]
                    for part in parts:
                        self._send(str(part.compile(dialect=self.database.dialect)))
                self.ask(self.sql.set_format, {"format": FORMAT})
