"""django-celery-results' database backend."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Any

from celery.result import GroupResult
from dateutil import tz
from django import db
from django.utils import timezone
from django_celery_results.models import ChordCounter

from failwell.adapters.results.base import Results, leaf_ids, printable
from failwell.adapters.results.overrides import Overrides
from failwell.adapters.transactions import django_connections
from failwell.store.locate import DjangoSqliteLocation, Location, SqlLocation, require_sql


class DjangoOverrides(Overrides):
    def apply_chord(self, header: Any, body: Any, **options: Any) -> Any:
        """It would count a group in the header as one, though each of its members reports."""
        if not isinstance(header, GroupResult):
            header = self.app.GroupResult(*header)
        if ChordCounter.objects.filter(group_id=header.id).exists():
            return None  # The step before it is sending it again, after an outage.
        counted = {**body, "chord_size": len(list(leaf_ids(header)))}
        return super().apply_chord(header, counted, **options)  # type: ignore[misc]


class DjangoResults(Results):
    overrides = DjangoOverrides
    on_sql = yields_journal = cleans_up = True

    def journal_location(self) -> Location | None:
        """On connections of our own: never in a task's transaction."""
        connection = db.connections[db.router.db_for_write(self.backend.TaskModel)]
        params = connection.get_connection_params()
        if connection.vendor == "sqlite" and not connection.is_in_memory_db():
            require_sql()
            timeout = {"timeout": params["timeout"]} if "timeout" in params else {}
            path = params["database"]
            return DjangoSqliteLocation(f"sqlite:///{path}", timeout, connection.alias)
        if connection.vendor != "postgresql":
            return None
        require_sql()
        from sqlalchemy import URL

        url = URL.create(
            f"postgresql+{connection.Database.__name__}",
            username=params.pop("user", None),
            database=params.pop("dbname", None) or params.pop("database", None),
        )
        plain = {name: value for name, value in params.items() if isinstance(value, str | int)}
        return SqlLocation(url.render_as_string(), plain)

    def naive_zone(self) -> tzinfo | None:
        local: tzinfo = tz.tzlocal()  # Django sets the process's zone to its TIME_ZONE.
        return local

    def storable(self, traceback: str) -> str:
        return printable(traceback)

    def in_transaction(self) -> bool:
        return any(connection.in_atomic_block for connection in django_connections())

    def renew(self, step_ids: Sequence[str]) -> None:
        self.backend.TaskModel.objects.filter(task_id__in=step_ids).update(date_done=timezone.now())

    def count_is_spent(self, group: str) -> bool:
        return not ChordCounter.objects.filter(group_id=group).exists()

    def keep_header(self, group: str) -> None:
        # It deletes its list of members before it says that the chord has failed.
        counter = ChordCounter.objects.filter(group_id=group).first()
        if counter and not self.backend.restore_group(group, cache=False):
            self.backend.save_group(group, counter.group_result(app=self.backend.app))

    def forget_chord(self, group: str) -> None:
        ChordCounter.objects.filter(group_id=group).delete()
