"""Ends the steps whose messages RabbitMQ has dropped, without a word, at their ``expires``."""

import time
from collections.abc import Iterable

from celery import states

from failwell.context import AppContext
from failwell.core import outcome as endings
from failwell.core import records
from failwell.core.message import moment
from failwell.core.records import Record
from failwell.engine import addons, results
from failwell.engine.step import settle
from failwell.maintenance import rescuer
from failwell.store.interface import Store


def waits(context: AppContext, record: Record) -> dict[str, int]:
    """For each queued token that expires, the milliseconds until it is overdue."""
    queued = (
        name
        for name, step_state in record.step_states.items()
        if step_state.status == records.QUEUED
    )
    rows = {name: row for name in queued if "id" in (row := record.row(name)) and "task" in row}
    grace = context.lease // 5
    return {
        name: int((expires - time.time()) * 1000) + grace
        for name, row in rows.items()
        if (expires := moment(row.get("expires"))) is not None
    }


def overdue(context: AppContext, record: Record) -> list[str]:
    return [name for name, wait in waits(context, record).items() if wait <= 0]


def at_workers(context: AppContext, ids: Iterable[str]) -> set[str]:
    """A step may have started in time on a worker that has no failwell, or cannot tell it."""
    with context.app.connection_for_write() as broker:
        if "fanout" not in broker.transport.implements.exchange_type:
            return set()
        replies = context.app.control.inspect(connection=broker).query_task(*ids) or {}
    return {step_id for found in replies.values() for step_id in found}


def end_overdue(context: AppContext, store: Store, record: Record, name: str) -> None:
    attempt = rescuer.revive(
        context, record, name, rescuer.saved_message(store, record.head.id, name)
    )
    with addons.schema_of(context, attempt.request):
        meta = results.meta_of(attempt.backend, attempt.id)
    if meta["status"] in (states.PENDING, states.RETRY) and rescuer.take(attempt, ""):
        settle.settle(attempt, endings.expired())
