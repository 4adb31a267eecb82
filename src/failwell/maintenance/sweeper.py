"""Looks after the runs that have gone quiet, and mends what an outage or a crash left behind."""

from celery import states

from failwell.context import AppContext, logger
from failwell.core import causes, records
from failwell.core.records import Head, Record, Row, dump
from failwell.core.redaction.redact import Redactor
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.engine import finish, results, resume
from failwell.errors import Stopped
from failwell.maintenance import expiry
from failwell.retention import eviction, pruner
from failwell.store.interface import Change, Close, Store

#: How many of a run's steps one sweep looks up in the result backend.
LOOKUPS = 200
#: In milliseconds.
SETTLING = 400
LONGEST_PAUSE = 3_600_000
#: In leases: the same while a step runs, since its holder may have dropped out of the index.
LONGEST_BUSY_PAUSE = 4

_GAP = "The journal missed a step; what it shows of that step comes from the result backend."


def sweep(context: AppContext, store: Store, head: Head, trusted: bool) -> Record | None:
    """Returns the run if it is quiet, and its record can be gone by.

    ``trusted`` is false while writes that an outage held up may still be on their way.
    """
    if head.state == "running" and 0 <= store.now() - head.updated < SETTLING:
        # Busy, so not worth reading: a wide run is long.
        store.update(head.id, Change(due=2 * SETTLING))
        return None
    record = store.load(head.id)
    if record is None:
        store.drop(head.id)
        return None
    finish.send_handlers(context, store, record, again=True)
    if record.head.state != "running":
        if not record.each(records.OUTBOX):
            store.update(head.id, Change(due=-1))
            # A resume may have come in between, and needs its sweeps.
            if (latest := store.load(head.id)) and latest.head.state == "running":
                store.update(head.id, Change(due=context.lease))
        return None
    silence = record.now - record.head.updated
    if finish.finish(context, store, head.id, record):
        return None
    pause = (
        min(max(silence // 2, context.lease // 3), LONGEST_PAUSE) if trusted else context.lease // 3
    )
    # Until a resume has cleared the old results, they say nothing about its steps.
    trusted = trusted and not resume.job_under_way(record)
    if trusted and silence >= context.lease:
        if pruner.is_abandoned(context, record) and eviction.give_up(context, store, record):
            logger.warning("Run %s has been silent for too long, and is dropped.", head.id)
            return None
        if _look_for_results(context, store, record):
            pause = 500
    if trusted:
        pause = min([pause, *(wait for wait in expiry.waits(context, record).values() if wait > 0)])
    if any(step_state.status in records.BUSY for step_state in record.step_states.values()):
        pause = min(pause, LONGEST_BUSY_PAUSE * context.lease)
    store.update(head.id, Change(due=pause if record.open else min(pause, max(silence, 500))))
    return record if trusted else None


def _open_rows(record: Record) -> list[tuple[str, Row]]:
    rows = (
        (name, record.row(name))
        for name, step_state in record.step_states.items()
        if step_state.open
    )
    return [(name, row) for name, row in rows if "id" in row and "task" in row]


def _look_for_results(context: AppContext, store: Store, record: Record) -> bool:
    """Closes the steps that ended unrecorded: in an outage, or on a worker without failwell."""
    run, found = record.head.id, False
    for name, row in _open_rows(record)[:LOOKUPS]:
        step_state = record.step_states[name]
        if step_state.status in records.BUSY or "redo" in row:
            continue
        if ended := _from_backend(context, row, record.head.created):
            # Returnable, so that a wrong guess keeps no message from running.
            close = Close(
                run, name, step_state.attempt_number, "sweep", dump(ended), finish_by=records.SWEEP
            )
            close.status, close.keep_message = records.RETURNABLE, ended["state"] != "succeeded"
            store.close(close)
            found = True
    if record.open:
        return found
    pending = [step for step in assemble(record).run.steps if step.state == "pending"]
    rows = ({"id": step.id, "task": step.task} for step in pending[:LOOKUPS])
    guessed: dict[str, str | None] = {}
    for row in rows:
        if ended := _from_backend(context, row, record.head.created):
            guessed[records.GUESSED + digest(row["id"])] = dump(ended)
            if ended["state"] != "succeeded":
                break  # Celery stores the same failure for the steps that it skipped.
    return bool(guessed and store.update(run, Change(fields=guessed)))


def _from_backend(context: AppContext, row: Row, since: int) -> Row | None:
    meta = results.meta_of(results.backend_for(context, row["task"]), row["id"])
    if not results.stored_since(meta, since):
        return None
    if meta["status"] == states.SUCCESS:
        return row | {"state": "succeeded", "gap": _GAP}
    ended, state = meta["result"], "failed"
    # A cancel also stores REVOKED for a step whose message is still to come.
    if meta["status"] == states.REVOKED and "start" in row:
        state = "stopped" if isinstance(ended, Stopped) else "cancelled"
    elif meta["status"] != states.FAILURE or not isinstance(ended, BaseException):
        return None
    # Without the step's arguments, its secrets could not be kept out of the message.
    error = causes.describe(ended, "", Redactor(), message="see the result backend")
    return row | {"state": state, "gap": _GAP, "error": vars(error)}
