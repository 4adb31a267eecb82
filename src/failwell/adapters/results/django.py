"""django-celery-results' database backend."""

from collections.abc import Sequence
from datetime import tzinfo
from functools import partial
from typing import Any

from celery.result import GroupResult
from dateutil import tz
from django import db
from django.utils import timezone
from django_celery_results.models import ChordCounter

from failwell.adapters.results.base import Results, leaf_ids, printable
from failwell.adapters.results.overrides import Overrides
from failwell.adapters.transactions import django_connections
from failwell.store.locate import (
    DjangoSqliteLocation,
    Location,
    SqlLocation,
    driver_named,
    require_sql,
)
from failwell.store.login import CONNECT_TIMEOUT, Login, Way, for_connecting, unpooled


def _options(connection: Any) -> dict[str, object]:
    options = for_connecting(connection.get_connection_params())
    if connection.vendor != "postgresql":
        return options
    # The drivers make a text of anything, such as a path or a lazy password.
    given = {name: one for name, one in options.items() if not (one is None or callable(one))}
    return {name: value if isinstance(value, int) else str(value) for name, value in given.items()}


def _way_in(alias: str) -> Way:
    own = db.connections[alias]
    options = {"connect_timeout": CONNECT_TIMEOUT, **unpooled(own.settings_dict["OPTIONS"])}
    # In the place of this thread's own, which a receiver of ``connection_created`` may use.
    new = db.connections[alias] = type(own)(own.settings_dict | {"OPTIONS": options}, alias)
    try:
        with new.cursor():
            return Way.of(new.connection, _options(new), new.vendor == "postgresql")
    finally:
        db.connections[alias] = own
        new.close()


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
        params, vendor = _options(connection), connection.vendor
        if vendor == "sqlite" and not connection.is_in_memory_db():
            require_sql()
            timeout = {"timeout": params["timeout"]} if "timeout" in params else {}
            path = params["database"]
            return DjangoSqliteLocation(f"sqlite:///{path}", timeout, connection.alias)
        if vendor not in ("postgresql", "mysql"):
            return None
        require_sql()
        from sqlalchemy import URL

        if not (driver := driver_named(vendor, connection.Database.__name__)):
            self.journal_lacks = f"cannot use {connection.Database.__name__}. Set failwell_backend."
            return None
        user, name = params.pop("user", ""), params.pop("dbname", "") or params.pop("database", "")
        url = URL.create(f"{vendor}+{driver}", str(user) or None, database=str(name) or None)
        role = connection.settings_dict["OPTIONS"].get("assume_role")
        login = Login.like(partial(_way_in, connection.alias), {"role": role} if role else {})
        return SqlLocation(url.render_as_string(), params, login=login)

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
