"""Celery's own database backend."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo
from functools import cached_property
from zoneinfo import ZoneInfo

from sqlalchemy import text, update

from failwell.adapters import compat
from failwell.adapters.results.base import Results, printable
from failwell.store.locate import Location, sql_location


class SqlAlchemyResults(Results):
    on_sql = cleans_up = True

    def journal_location(self) -> Location | None:
        connect_args = dict(self.backend.engine_options.get("connect_args", {}))
        try:
            return sql_location(str(self.backend.url), connect_args)
        except ImportError:  # Results may use a driver that the journal cannot.
            self.journal_lacks = "needs psycopg. Install it with: pip install 'failwell[postgres]'"
            return None

    def storable(self, traceback: str) -> str:
        return printable(traceback)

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
