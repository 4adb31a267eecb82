"""Cancels a run: no further step of it starts, on any worker."""

import time
from contextlib import suppress
from typing import Any

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core import outcome, records
from failwell.core.canvas import UNLOCK
from failwell.core.payloads import MissingKey
from failwell.core.records import Record
from failwell.core.report import audit
from failwell.core.report.assemble import assemble
from failwell.engine import finding, results
from failwell.engine.step import orphans
from failwell.engine.step.conclusion import conclude
from failwell.store.interface import Change


def cancel(context: AppContext, reference: Any, terminate: bool = False) -> bool | None:
    """False if the run had already ended. ``None`` if the journal knows of no such run."""
    store = context.store
    record = finding.find(store, reference) or _forbid(context, reference)
    if record is None:
        return None
    if record.head.state != "running":
        return False
    entry = audit.fields_for(record, cancel="terminating its running steps" * terminate)
    store.update(record.head.id, Change(cancelled=True, fields=entry))
    # Read again: any step that starts from here on sees the flag.
    record = store.load(record.head.id)
    if record is None:
        # A full journal gave it up just then.
        return cancel(context, reference, terminate)
    if record.head.state != "running":
        return False
    ending, steps = outcome.run_cancelled(), assemble(record).run.steps
    for step in steps:
        if step.state == "pending":
            results.store_by_id(context, step.id, step.task, ending.celery_state, ending.error)
    # Without the key, a step that waits ends at its ETA.
    with compat.as_current(context.app), suppress(MissingKey):
        _end_waiting(context, record)
    if terminate and (running := [step.id for step in steps if step.state == "running"]):
        context.app.control.revoke(running, terminate=True)
    return True


def _forbid(context: AppContext, reference: Any) -> Record | None:
    """No worker has seen the run, so the first one that does finds its id forbidden."""
    store, ids = context.store, finding.ids_of(reference)
    store.forbid(ids)
    # Time for a worker that was recording the run at that very moment to commit.
    time.sleep(0.05)
    if record := finding.find(store, reference):
        store.forbid(ids, forbidden=False)
        return record
    ending = outcome.run_cancelled()
    for one in ids:
        results.store_by_id(context, one, "", ending.celery_state, ending.error)
    return None


def _end_waiting(context: AppContext, record: Record) -> None:
    """The journal has these steps' messages, so they need not wait for their ETA to end."""
    for state, waiting in record.open_attempts():
        if state.status == records.WAITING and waiting.task != UNLOCK:
            if saved := orphans.saved_message(context, record.head.id, waiting.step_key):
                attempt = orphans.revive(context, record, waiting.step_key, saved)
                if attempt.take_over(context.temporary_owner(), ""):
                    conclude(attempt, outcome.run_cancelled())
