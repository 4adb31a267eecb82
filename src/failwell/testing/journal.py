"""A journal for one test worker: the SQL journal, on SQLite in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from failwell.adapters.mixing import mix_into
from failwell.context import AppContext
from failwell.core.ticket import fresh
from failwell.store.guard import PATIENT, Journal
from failwell.store.interface import Store
from failwell.store.sql.link import SqlConnections
from failwell.store.sql.schema import metadata
from failwell.store.sql.store import SqlStore


@cache
def _link(pid: int) -> SqlConnections:
    """One for the process, since making tables and compiling statements outlasts most tests."""
    return SqlConnections("sqlite://", {}, PATIENT)


@dataclass
class _InMemory:
    store: Store
    label: str = "memory"

    def open(self, namespace: str, timeout: float) -> Store:
        return self.store


class _Pinned:
    """A context forgets its journal whenever a setting changes. This one has nowhere to find it."""

    pinned: Journal

    @property
    def journal(self) -> Journal:
        return self.pinned


@contextmanager
def journal_in_memory(context: AppContext) -> Iterator[None]:
    link, space = _link(os.getpid()), fresh()
    kind = type(context)
    mix_into(context, _Pinned)
    vars(context)["pinned"] = Journal(_InMemory(SqlStore(link, space)), space)
    try:
        with context.worker.borrowed():
            yield
    finally:
        context.__class__ = kind
        del vars(context)["pinned"]
        context.planned.clear()
        deletes = [table.delete().where(table.c.space == space) for table in metadata.sorted_tables]
        link.run(lambda db: [db.execute(delete) for delete in deletes])
