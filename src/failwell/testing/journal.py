"""A journal for one test worker: the SQL journal, on SQLite in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from failwell.actions.site import Site
from failwell.hooks.mixing import mix_into
from failwell.journal.guarded import PATIENT, Journal
from failwell.journal.sql import SqlStore
from failwell.journal.sql_link import Link
from failwell.journal.sql_schema import metadata
from failwell.journal.store import Store
from failwell.model.ticket import fresh


@cache
def _link(pid: int) -> Link:
    """One for the process, since making tables and compiling statements outlasts most tests."""
    return Link("sqlite://", {}, PATIENT)


@dataclass
class _InMemory:
    store: Store
    label: str = "memory"

    def open(self, namespace: str, timeout: float) -> Store:
        return self.store


class _Pinned:
    """A site forgets its journal whenever a setting changes. This one has nowhere to find it."""

    pinned: Journal

    @property
    def journal(self) -> Journal:
        return self.pinned


@contextmanager
def journal_in_memory(site: Site) -> Iterator[None]:
    link, space = _link(os.getpid()), fresh()
    kind, before = type(site), (site.boot, site.handshake)
    mix_into(site, _Pinned)
    vars(site)["pinned"] = Journal(_InMemory(SqlStore(link, space)), space)
    site.handshake = None
    try:
        yield
    finally:
        site.__class__ = kind
        site.boot, site.handshake = before
        del vars(site)["pinned"]
        site.planned.clear()
        deletes = [table.delete().where(table.c.space == space) for table in metadata.sorted_tables]
        link.run(lambda db: [db.execute(delete) for delete in deletes])
