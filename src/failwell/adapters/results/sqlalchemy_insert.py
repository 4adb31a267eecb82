"""Adds a row to Celery's table on PostgreSQL, on a connection of the result backend's own."""

from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from sqlalchemy.dialects import postgresql
from sqlalchemy.engine import Engine
from sqlalchemy.exc import DBAPIError, StatementError

#: A connection's ``transaction_status`` outside a transaction.
_IDLE = 0


class Insert:
    def __init__(self, model: Any) -> None:
        table, mapped = model.__table__, model.__mapper__.columns
        #: All but ``id``, which a sequence fills.
        self.columns = {column.key: column for column in mapped if not column.primary_key}
        # It names the column, so it fails where a table would take a second row for a step.
        insert = postgresql.insert(table).on_conflict_do_nothing(index_elements=["task_id"])
        self._statement = insert.returning(table.c.id)
        self._dialect: Any = None

    def run(self, engine: Engine, row: Mapping[str, object]) -> bool:
        """False if the step has a row. It raises SQLAlchemy's errors."""
        if _is_plain(engine):
            self._dialect = self._dialect or engine.dialect
            error = self._dialect.loaded_dbapi.Error
            try:
                if (added := self._on_driver(engine, row)) is not None:
                    return added
            except error as cause:
                raise DBAPIError.instance(None, None, cause, error) from cause
        with engine.begin() as connection:
            values = {name: row[name] for name in self.columns}
            return bool(connection.execute(self._statement, values).first())

    @cached_property
    def _compiled(self) -> tuple[str, dict[str, Any]]:
        """The statement, and what turns each column's value into the driver's."""
        dialect = self._dialect
        text = self._statement.compile(dialect=dialect, column_keys=list(self.columns))
        kinds = {name: column.type.dialect_impl(dialect) for name, column in self.columns.items()}
        return str(text), {name: kind.bind_processor(dialect) for name, kind in kinds.items()}

    def _on_driver(self, engine: Engine, row: Mapping[str, object]) -> bool | None:
        """With no trips to begin and to commit. ``None`` if a pool's event has begun already."""
        with closing(engine.raw_connection()) as pooled:
            connection: Any = pooled.dbapi_connection
            if connection.info.transaction_status != _IDLE:
                return None
            text, converters = self._compiled
            try:
                values = {key: to(row[key]) if to else row[key] for key, to in converters.items()}
            except Exception as cause:  # As the engine reports a result that cannot be pickled.
                raise StatementError(repr(cause), text, None, cause) from cause
            try:
                before, connection.autocommit = connection.autocommit, True
                with connection.cursor() as cursor:
                    cursor.execute(text, values)
                    added = bool(cursor.rowcount == 1)
                connection.autocommit = before
            except BaseException:
                pooled.invalidate()  # Nobody else may get it while it commits by itself.
                raise
        return added


def _is_plain(engine: Engine) -> bool:
    """Whether nothing watches or changes what the engine sends, as a tracer or a tenant would."""
    watched = any(getattr(one, "_has_events", True) for one in (engine, engine.dialect))
    known = engine.driver in ("psycopg", "psycopg2") and engine.dialect.paramstyle == "pyformat"
    known &= hasattr(engine.dialect, "loaded_dbapi")  # SQLAlchemy 2
    return known and not (watched or engine.echo or engine.get_execution_options())
