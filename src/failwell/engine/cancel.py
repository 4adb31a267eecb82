"""Cancels a run: no further step of it starts, on any worker."""

import time
from typing import Any

from failwell.adapters.brokers import broadcasts
from failwell.context import AppContext
from failwell.core import outcome
from failwell.core.records import Record
from failwell.core.report import audit
from failwell.core.report.assemble import assemble
from failwell.core.report.stall import stalls_in
from failwell.engine import finding, results
from failwell.engine.stalls import halting
from failwell.errors import FailwellError
from failwell.retention import cancels


def cancel(context: AppContext, reference: Any, terminate: bool = False) -> bool | None:
    """False if the run had already ended. ``None`` if the journal knows of no such run."""
    if terminate:
        require_terminate(context)
    store = context.store
    record = finding.find(store, reference) or _forbid(context, reference)
    if record is None:
        return None
    if record.head.state != "running":
        return False
    if record.is_undoing and not (record.cancelled or stalls_in(record)):
        return False  # Or a cancel that is repeated would stop the undos of the first.
    entry = audit.fields_for(record, cancel="terminating its running steps" * terminate)
    record = halting.halt(context, record, fields=entry)
    if record is None:
        # A full journal gave it up just then.
        return cancel(context, reference, terminate)
    if record.head.state != "running":
        return False
    steps = assemble(record).run.steps if terminate and record.cancelled else []
    if running := [step.id for step in steps if step.state == "running"]:
        context.app.control.revoke(running, terminate=True)
    return True


def require_terminate(context: AppContext) -> None:
    if why := broadcasts.why_not(context.app):
        raise FailwellError(
            f"Running steps cannot be killed, since {why}. Nothing was cancelled. Cancel without "
            "terminate: they then finish, and no further step starts."
        )


def _forbid(context: AppContext, reference: Any) -> Record | None:
    """No worker has seen the run, so the first one that does finds its id forbidden."""
    store, ids = context.store, finding.ids_of(reference)
    cancels.remember(store, ids, int(context.settings.keep_silent_for * 1000))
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
