"""Ends the steps whose messages RabbitMQ has dropped, without a word, at their ``expires``."""

import time
from collections.abc import Iterable

from celery import states

from failwell.adapters.brokers import broker_on
from failwell.adapters.results import results_in
from failwell.context import AppContext
from failwell.core import outcome, records
from failwell.core.message import moment
from failwell.core.records import Record
from failwell.engine import addons
from failwell.engine.step import orphans, passing
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.maintenance.complaints import Complaints


def waits(context: AppContext, record: Record) -> dict[str, int]:
    """For each queued step that expires, by its key, the milliseconds until it is overdue."""
    grace = context.lease // 5
    return {
        attempt.step_key: int((expires - time.time()) * 1000) + grace
        for state, attempt in record.open_attempts()
        if state.status == records.QUEUED and attempt.id and (expires := moment(attempt.expires))
    }


def _at_workers(context: AppContext, ids: Iterable[str]) -> set[str]:
    """A step may have started in time on a worker that has no failwell, or cannot tell it."""
    with context.app.connection_for_write() as broker:
        if not broker_on(broker).has_fanout:
            return set()
        replies = context.app.control.inspect(connection=broker).query_task(*ids) or {}
    return {step_id for found in replies.values() for step_id in found}


def end_overdue(context: AppContext, quiet: list[Record], complaints: Complaints) -> None:
    overdue = [
        (record, record.latest(step_key))
        for record in quiet
        for step_key, wait in waits(context, record).items()
        if wait <= 0
    ]
    if overdue and not broker_on(context.app.connection_for_write()).drops_expired:
        return  # The worker that takes the message ends its step.
    taken = _at_workers(context, [step.id for _, step in overdue]) if overdue else set()
    for record, step in overdue:
        if step.id not in taken:
            with complaints.about(record.head.id):
                attempt = orphans.revive(context, record, step.step_key)
                if _has_not_run(attempt) and orphans.take(attempt, ""):
                    conclude(attempt, outcome.expired())


def _has_not_run(attempt: Attempt) -> bool:
    """A missing result shows that only for a step that would have left one."""
    stored = results_in(attempt.delivery.backend)
    if not stored.readable or passing.ignores_result(attempt):
        return False
    with addons.schema_of(attempt.context, attempt.delivery.request):
        return stored.read(attempt.id).state in (states.PENDING, states.RETRY)
