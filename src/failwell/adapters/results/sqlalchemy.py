"""Celery's own database backend."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from sqlalchemy import text, update
from sqlalchemy.exc import ProgrammingError, SQLAlchemyError

from failwell.adapters import compat
from failwell.adapters.results.base import Results, printable
from failwell.adapters.results.overrides import Overrides
from failwell.adapters.results.sqlalchemy_insert import Insert
from failwell.adapters.results.sqlalchemy_login import journal_beside, on_mysql
from failwell.adapters.results.sqlalchemy_poll import ReadAhead
from failwell.store.locate import Location


class SqlAlchemyOverrides(Overrides):
    task_cls: Any
    _failwell_last = ""
    _failwell_ahead: ReadAhead | None = None

    def _query_task(self, session: Any, task_id: str, *args: Any, **kwargs: Any) -> Any:
        """Celery 5.7 reads every row through this."""
        join, ahead = self.failwell_join(), self._failwell_ahead
        if join and not (args or kwargs) and vars(self)["failwell_results"].is_stock:
            if not ahead or ahead.join is not join:
                ahead = self._failwell_ahead = ReadAhead(join)
            if row := ahead.row(session, self.task_cls, task_id):
                return row
        return super()._query_task(session, task_id, *args, **kwargs)  # type: ignore[misc]

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Context | None = None,
        **more: Any,
    ) -> Any:
        # An insert that meets a row would use up one of the table's ids.
        has_row, self._failwell_last = self._failwell_last == task_id, task_id
        if state == states.SUCCESS and request and self.failwell_in_step():
            is_first = not (has_row or getattr(request, "retries", None))
            if is_first and vars(self)["failwell_results"].store_first(task_id, result, request):
                return None
        store = super()._store_result  # type: ignore[misc]
        return store(task_id, result, state, traceback, request=request, **more)


class SqlAlchemyResults(Results):
    overrides = SqlAlchemyOverrides
    on_sql = cleans_up = True

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        # Older workers, which know no MySQL, keep the journal on the broker.
        self.yields_journal = on_mysql(backend)

    def journal_location(self) -> Location | None:
        location, self.journal_lacks = journal_beside(self.backend)
        return location

    @cached_property
    def is_stock(self) -> bool:
        """Celery's own classes, on PostgreSQL. A subclass may store in its own way."""
        backend = self.backend
        kinds = compat.plain_type(backend), backend.task_cls
        stock = all(kind.__module__.startswith("celery.backends.database") for kind in kinds)
        return stock and str(backend.url).startswith("postgresql")

    @cached_property
    def _insert(self) -> Insert | None:
        return Insert(self.backend.task_cls) if self.is_stock else None

    def store_first(self, step_id: str, result: object, request: Context) -> bool:
        """Celery's read, insert and update in one statement. False if Celery must do it after all.

        That pays for most of the journal.
        """
        backend, insert = self.backend, self._insert
        if insert is None:
            return False
        row = SimpleNamespace(**dict.fromkeys(insert.columns) | {"task_id": step_id})
        backend._update_result(row, result, states.SUCCESS, traceback=None, request=request)
        try:
            return insert.run(backend.ResultSession().get_bind(), vars(row))
        except ProgrammingError:
            self._insert = None  # The table is not as Celery makes it.
        except SQLAlchemyError:
            pass  # Celery has its own policy for retries, and its own errors.
        return False

    def storable(self, traceback: str) -> str:
        plain = printable(traceback)
        # MySQL's TEXT holds no more, and the end says most.
        return plain.encode()[-65_000:].decode(errors="ignore") if on_mysql(self.backend) else plain

    def renew(self, step_ids: Sequence[str]) -> None:
        table, now = self.backend.task_cls, self.backend.app.now()
        with self.backend.ResultSession() as session:
            session.execute(update(table).where(table.task_id.in_(step_ids)).values(date_done=now))
            session.commit()

    def naive_zone(self) -> tzinfo | None:
        return self._zone

    @cached_property
    def _zone(self) -> tzinfo | None:
        # PostgreSQL converts a time with a zone to its own; the others cut the zone off.
        with self.backend.ResultSession() as session:
            converts = session.get_bind().dialect.name == "postgresql"
            converts = converts and not compat.NAIVE_DATE_DONE
            name = session.scalar(text("SHOW TimeZone")) if converts else None
        with suppress(KeyError, ValueError, OSError):
            return ZoneInfo(name) if name else compat.date_done_zone(self.backend.app)
        return None
