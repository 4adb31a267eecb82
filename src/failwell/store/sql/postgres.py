"""A connection to PostgreSQL, or to a pooler in front of it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from failwell.errors import JournalUnavailable
from failwell.store.sql.session import Session, Values

_USABLE = "has_table_privilege(oid, 'SELECT')"
_MAY_CREATE = "SELECT 1 WHERE has_schema_privilege(current_schema(), 'CREATE')"
_HEADROOM = r"""
WITH clients AS (
    SELECT datname, usename FROM pg_stat_activity WHERE datid IS NOT NULL AND usesysid IS NOT NULL
), limits (most, used) AS (
    SELECT (
        SELECT sum(CASE name WHEN 'max_connections' THEN 1 ELSE -1 END * setting::int)
        FROM (VALUES ('max_connections'), ('superuser_reserved_connections'),
            ('reserved_connections')) AS names (name), current_setting(name, true) AS setting
    ), (SELECT count(*) FROM clients)
    UNION ALL
    SELECT rolconnlimit, (SELECT count(*) FROM clients WHERE usename = rolname)
    FROM pg_roles WHERE rolname = session_user
    UNION ALL
    SELECT datconnlimit, (SELECT count(*) FROM clients WHERE datname = current_database())
    FROM pg_database WHERE datname = current_database()
)
SELECT min(most - used - greatest(:margin, most / 5)), (
    SELECT coalesce(sum(substring(value FROM '"slots"\W+(\d{1,6})')::int), 0)
    FROM failwell_notes
    WHERE kind = 'worker' AND number > date_part('epoch', clock_timestamp()) * 1000
) FROM limits WHERE most >= 0
"""


def _literal(text: str) -> str:
    return "E'" + "".join(f"\\U{ord(char):08x}" for char in text) + "'"


class PostgresSession(Session):
    #: Goes before every statement that begins a transaction, where a session keeps nothing.
    _preamble = ""
    #: For prepared statements, where the session can keep them.
    _cursors: Mapping[str, Any] | None = None

    def headroom(self, margin: int) -> tuple[int, int]:
        [(free, slots)] = self.ask(_HEADROOM, {"margin": margin})
        return int(free), int(slots)

    def ask(self, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        return self._prepared("", statement, parameters)

    def ask_often(self, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        """psycopg looks up its adapters again whenever a cursor's statement changes."""
        return self._prepared(statement, statement, parameters)

    def _prepared(self, on: str, statement: str, parameters: Mapping[str, object]) -> list[Values]:
        if self._cursors is None:
            return super().ask(statement, parameters)
        cursor = self._cursors[on]
        cursor.execute(self.database.text(statement), parameters, prepare=True)
        self.answers += 1
        # psycopg's description is dear, and its row number says as much.
        return [] if cursor.rownumber is None else cursor.fetchall()

    def _send(self, text: str, *parameters: Mapping[str, object]) -> list[Values]:
        if not self._preamble or self.in_transaction:
            return super()._send(text, *parameters)
        cursor = self._cursor
        cursor.execute(self._preamble + text, *parameters)
        self.answers += 1
        with suppress(self.database.driver.NotSupportedError):  # psycopg2 has only the last.
            while cursor.nextset():
                pass
        return cursor.fetchall() if cursor.description else []

    def _set_up(self) -> None:
        self._tune()
        login = self.database.login
        # Tables that the plain login has made stay in use, since older workers know no others.
        ways = [login.way.settings, {}] if login.way.settings else [{}]
        if self._choose(ways, f"{self.sql.has_tables} AND {_USABLE}"):
            return
        if login.doubt:
            raise JournalUnavailable(f"it has no tables yet, and {login.doubt}")
        if not self._choose(ways, _MAY_CREATE):
            self._use(ways[0])
        super()._set_up()

    def _tune(self) -> None:
        connection, self._preamble, self._cursors = self.connection, "", None
        connection.autocommit = True
        can_prepare = hasattr(connection, "prepare_threshold")
        if can_prepare:
            connection.prepare_threshold = None
            # It sends values as text: several statements can go together, each planned for them.
            self._cursor = self.database.driver.ClientCursor(connection)
        # A pooler makes up the process id that it announces, and may not keep a session's state.
        self.direct = self._send("SELECT pg_backend_pid()")[0][0] == connection.info.backend_pid
        if not self.direct:
            return
        # A plan that was made while a table was small must still do when it has grown.
        self._send("SET enable_seqscan = off; SET jit = off")
        self._send("SET default_transaction_isolation = 'read committed'")
        if can_prepare:
            connection.prepare_threshold, self._cursors = 2**31, defaultdict(connection.cursor)
        if can_prepare and connection.info.server_version >= 12_00_00:
            # On small tables it may choose to plan every call, which doubles the server's work.
            self._send("SET plan_cache_mode = force_generic_plan")

    def _choose(self, ways: list[Mapping[str, str]], test: str) -> bool:
        """Leaves the session with the first settings that pass."""
        for settings in ways:
            if len(ways) > 1 or not self.direct:
                self._use(settings)
            if self._send(test):
                return True
        return False

    def _use(self, settings: Mapping[str, str]) -> None:
        sets = "".join(
            f"SELECT set_config('{name}', {_literal(value)}, {not self.direct}); "
            for name, value in settings.items()
        )
        if self.direct:
            self._send(f"RESET role; RESET search_path; {sets}")
        else:
            self._preamble = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {sets}"
