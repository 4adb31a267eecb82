"""Cancels a run: no further step of it starts, on any worker."""

import time
from typing import Any

from failwell import compat
from failwell.actions import endings, reap, report, results, settle
from failwell.actions.site import Site
from failwell.journal.store import Change
from failwell.model import records
from failwell.model.assemble import assemble
from failwell.model.canvas import UNLOCK
from failwell.model.records import Record


def cancel(site: Site, reference: Any, terminate: bool = False) -> bool | None:
    """False if the run had already ended. ``None`` if the journal knows of no such run."""
    store = site.store
    record = report.find(store, reference) or _forbid(site, reference)
    if record is None:
        return None
    if record.head.state != "running":
        return False
    store.update(record.head.id, Change(cancelled=True))
    # Read again: any step that starts from here on sees the flag.
    record = store.load(record.head.id)
    if record is None:
        # A full journal gave it up just then.
        return cancel(site, reference, terminate)
    if record.head.state != "running":
        return False
    ending, steps = endings.cancelled(), assemble(record).run.steps
    for step in steps:
        if step.state == "pending":
            results.store_by_id(site, step.id, step.task, ending.state, ending.error)
    with compat.as_current(site.app):
        _end_waiting(site, record)
    if terminate and (running := [step.id for step in steps if step.state == "running"]):
        site.app.control.revoke(running, terminate=True)
    return True


def _forbid(site: Site, reference: Any) -> Record | None:
    """No worker has seen the run, so the first one that does finds its id forbidden."""
    store, ids = site.store, report.ids_of(reference)
    store.forbid(ids)
    # Time for a worker that was recording the run at that very moment to commit.
    time.sleep(0.05)
    if record := report.find(store, reference):
        store.forbid(ids, forbidden=False)
        return record
    ending = endings.cancelled()
    for one in ids:
        results.store_by_id(site, one, "", ending.state, ending.error)
    return None


def _end_waiting(site: Site, record: Record) -> None:
    """The journal has these steps' messages, so they need not wait for their ETA to end."""
    for name, token in record.tokens.items():
        if token.status == records.WAITING and record.row(name).get("task") != UNLOCK:
            if saved := reap.saved_message(site.store, record.head.id, name):
                attempt = reap.revive(site, record, name, saved)
                if attempt.take_over(site.passing_holder(), ""):
                    settle.settle(attempt, endings.cancelled())
