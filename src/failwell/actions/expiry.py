"""Ends the steps whose messages RabbitMQ has dropped, without a word, at their ``expires``."""

import time
from collections.abc import Iterable

from celery import states

from failwell.actions import addons, endings, reap, results, settle
from failwell.actions.site import Site
from failwell.journal.store import Store
from failwell.model import records
from failwell.model.message import moment
from failwell.model.records import Record


def waits(site: Site, record: Record) -> dict[str, int]:
    """For each queued token that expires, the milliseconds until it is overdue."""
    queued = (name for name, token in record.tokens.items() if token.status == records.QUEUED)
    rows = {name: row for name in queued if "id" in (row := record.row(name)) and "task" in row}
    grace = site.lease // 5
    return {
        name: int((expires - time.time()) * 1000) + grace
        for name, row in rows.items()
        if (expires := moment(row.get("expires"))) is not None
    }


def overdue(site: Site, record: Record) -> list[str]:
    return [name for name, wait in waits(site, record).items() if wait <= 0]


def at_workers(site: Site, ids: Iterable[str]) -> set[str]:
    """A step may have started in time on a worker that has no failwell, or cannot tell it."""
    with site.app.connection_for_write() as broker:
        if "fanout" not in broker.transport.implements.exchange_type:
            return set()
        replies = site.app.control.inspect(connection=broker).query_task(*ids) or {}
    return {step_id for found in replies.values() for step_id in found}


def end_overdue(site: Site, store: Store, record: Record, name: str) -> None:
    attempt = reap.revive(site, record, name, reap.saved_message(store, record.head.id, name))
    with addons.schema_of(site, attempt.request):
        meta = results.meta_of(attempt.backend, attempt.id)
    if meta["status"] in (states.PENDING, states.RETRY) and reap.take(attempt, ""):
        settle.settle(attempt, endings.expired())
