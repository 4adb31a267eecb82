"""Erases an ended run from the journal.

A stub stays in its place, with no users' data and in no listing. The rules of a step write nothing
to it, and its closed steps refuse a late copy, also on an older worker. What is to be erased
elsewhere is a job, written with the stub, so that a worker finishes what a caller could not.
"""

from contextlib import suppress
from dataclasses import replace

from failwell import points
from failwell.context import AppContext
from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.records import ERASED, Record, StepState
from failwell.engine import finding, jobs
from failwell.engine.forget import traces
from failwell.engine.jobs import Job
from failwell.errors import FailwellError
from failwell.retention import keys
from failwell.store.interface import Change, MemoMoved


def find(context: AppContext, reference: object) -> Record:
    """Also a run whose erasure was cut short."""
    record = finding.find(context.store, reference, half_erased=True)
    is_stub = record and record.head.state == ERASED
    return record if record and is_stub else finding.require(context, reference)


def check(record: Record) -> None:
    run = record.head.id
    if record.head.state == "running" or any(one.busy for one in record.step_states.values()):
        raise FailwellError(f"Run {run} is running. Wait for it, or cancel it, and then forget it.")
    if any(job.kind == "on_end" for job in jobs.pending(record)):
        raise FailwellError(
            f"Run {run} has on_end handlers still to send. Forget it once a worker has sent them."
        )


def forget(context: AppContext, record: Record) -> None:
    """Raises ``FailwellError``, with nothing changed, if the run has not ended."""
    found: Record | None = record
    while found and found.head.state != ERASED:
        check(found)
        _erase(context, found)
        found = context.store.load(record.head.id)
    points.reach("after erasing")
    if found:
        carry_on(context, found, Job(found.head.id, "erase", ERASED, found.get(ERASED)))
    else:
        # It was pruned just now.
        traces.erase(context, record.head.id, traces.of(context, record))


def _erase(context: AppContext, record: Record) -> None:
    """Does nothing if the run or its key has moved on since it was read."""
    job = Job(record.head.id, "erase", ERASED, traces.of(context, record))
    change = jobs.scheduled(_emptied(record), job, context.lease)
    store, holds = context.store, keys.left_by(record, erased=True)
    own = [one for one in holds if store.memo(one.kind, one.name) == one.old]
    with suppress(MemoMoved):
        store.update(record.head.id, replace(change, memos=own), record.version)


def carry_on(context: AppContext, record: Record, job: Job) -> None:
    store, run = context.store, record.head.id
    traces.erase(context, run, job.payload)
    if record.head.state != ERASED:
        # An older worker has written to the stub, and its step is over.
        _erase(context, record)
        return
    # Once more, for a write that came just before the stub and left the run's version as it was.
    change = _emptied(record)
    change.fields[ERASED] = "{}"
    store.update(run, replace(change, forget_ids=store.ids(run), due=-1), record.version)


def _emptied(record: Record) -> Change:
    fields: dict[str, str | None] = {
        name: None for name in record.fields if not name.startswith(records.FENCE)
    }
    states = {}
    for step_key, state in record.step_states.items():
        last = state.attempt_number
        states[step_key] = StepState(last, records.CLOSED, ERASED)
        # An older worker records the late close of an earlier attempt, unless that is fenced.
        for number in range(max(0, last - records.KEPT_ATTEMPTS), last):
            fields[f"{records.FENCE}{step_key}:{number}"] = ERASED
        # Another queue's copy of its message is no duplicate, and this is what tells it so.
        if (attempt := record.attempt(step_key, last)).queue:
            kept = AttemptRecord(queue=attempt.queue, start=attempt.start)
            fields[records.attempt_field(step_key, last)] = kept.dump()
    return Change(
        state=ERASED,
        summary="",
        finish_by=records.SWEEP,
        step_states=states,
        fields=fields,
        blobs=dict.fromkeys(record.blobs),
        causes={},
    )
