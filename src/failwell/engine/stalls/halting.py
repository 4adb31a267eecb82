"""Halts a run from outside: no further step starts, and those that wait end at once.

The decision is written first, as the run's ``cancelled`` flag. Each later part is safe to repeat,
and the sweeper repeats them for as long as the run goes on.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from failwell import points
from failwell.adapters import compat
from failwell.adapters.brokers import broadcasts
from failwell.context import AppContext
from failwell.core import canvas, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import UNLOCK, Sig
from failwell.core.causes import Error
from failwell.core.outcome import Ending, Succeeded
from failwell.core.payloads import MissingKey
from failwell.core.records import Record, dump
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.engine import addons, errbacks, finish, jobs, results
from failwell.engine.containment import Contained
from failwell.engine.sending import Sender, sending_as
from failwell.engine.stalls import halts
from failwell.engine.step import chords, orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.store.interface import Change

#: How many saved messages are read at once.
_PAGE = 200


def halt(
    context: AppContext,
    run: Record,
    error: Exception | None = None,
    fields: Mapping[str, str | None] | None = None,
) -> Record | None:
    """Cancels a run; or with ``error`` fails it, and calls each of its errbacks once.

    Steps that are running finish. ``fields`` are written with the decision. Returns the run as
    that left it: it may have ended by itself just before, or be gone.
    """
    change = decision(context, run, error)
    change.fields.update(fields or {})
    context.store.update(run.head.id, change)
    points.reach("after halting")
    if context.journal:
        context.journal.recheck()  # Or the steps' closes would wait in this host's spool.
    # Read again: any step that starts from here on sees the flag.
    halted = context.store.load(run.head.id)
    if halted and halted.is_undoing and not run.is_undoing:
        # It has just ended by itself and turned round. The halt was not meant for its undos.
        owed: dict[str, str | None] = {records.ERRBACKS_OWED: None}
        context.store.update(run.head.id, Change(cancelled=False, fields=owed))
        return replace(halted, cancelled=False)
    if halted and halted.head.state == "running":
        with suppress(MissingKey):  # The decision stands, and a sweep carries it out.
            carry_out(context, halted, from_the_start=not run.cancelled)
    return halted


def decision(context: AppContext, run: Record, error: Exception | None) -> Change:
    """A run that is halted already keeps its first reason."""
    change = Change(cancelled=True, due=context.lease // 3)
    if not run.cancelled:
        change.blobs[records.HALT] = halts.encode(context, error) if error else None
        change.fields[records.ERRBACKS_OWED] = dump({"at": run.now}) if error else None
    return change


def carry_on(context: AppContext, run: Record) -> None:
    """For a halted run that has not ended: its halter died, or a step has been sent since."""
    owed_since = run.get(records.ERRBACKS_OWED).get("at")
    if owed_since is not None:
        if run.now - owed_since > context.lease:
            carry_out(context, run, from_the_start=True)
        return
    busy = [state.busy for state, step in run.open_attempts() if step.task != UNLOCK]
    if not (busy and all(busy)):
        carry_out(context, run, from_the_start=False)


def require_keys(context: AppContext, run: Record) -> None:
    """Failing a run is left whole to a process that can read its error and its errbacks."""
    names = [records.HALT, *(records.MESSAGE + one.step_key for _, one in run.open_attempts())]
    for start in range(0, len(names), _PAGE):
        saved = context.store.blobs(run.head.id, names[start : start + _PAGE])
        context.payloads.require_keys(saved.values())


def carry_out(context: AppContext, run: Record, from_the_start: bool) -> None:
    if not run.cancelled:
        return  # It has ended since, and a resume or a roll-back has begun.
    if records.HALT in run.blobs:
        require_keys(context, run)
    store, ending = context.store, halts.ending_of(context, run.head.id)
    # First, so that get() answers at once.
    for step in assemble(run).run.steps if from_the_start else ():
        if step.state == "pending":
            results.store_by_id(context, step.id, step.task, ending.celery_state, ending.error)
    with compat.as_current(context.app):
        if from_the_start and records.ERRBACKS_OWED in run.fields:
            _call_errbacks(context, run, ending)
            store.update(run.head.id, Change(fields={records.ERRBACKS_OWED: None}))
        if jobs.resume_under_way(run):
            return  # It may yet clear the results of the steps that it is sending.
        closed = _end_waiting(context, run, ending, from_the_start)
        closed += _end_polls(context, run.head.id, ending)
    # Their messages are still to come, and the journal may be away by then.
    broadcasts.tell_closed(context.app, closed)


def _end_waiting(context: AppContext, run: Record, ending: Ending, at_first: bool) -> list[int]:
    """Gives the marks of the attempts whose messages are refused from now on."""
    closed, waiting = [], [step for state, step in run.open_attempts() if not state.busy]
    for attempt in _revived(context, run, [one for one in waiting if one.task != UNLOCK]):
        if at_first and attempt.record.unreadable:
            attempt.note(unreadable=False, unsaved="all")  # What follows it has its results.
        if (own := _ending_for(attempt, run, ending)) and _take(attempt):
            conclude(attempt, own)
            if not own.returnable:
                closed.append(attempt.delivery.ticket.mark)
    return closed


def _end_polls(context: AppContext, run_id: str, ending: Ending) -> list[int]:
    """Likewise. A poll goes on for as long as a member may. By now it may be that of a resume."""
    left = context.store.load(run_id)
    if not (left and left.cancelled) or any(one.task != UNLOCK for _, one in left.open_attempts()):
        return []
    waiting = [step for state, step in left.open_attempts() if not state.busy]
    ended = [poll for poll in _revived(context, left, waiting) if _end_poll(poll, left, ending)]
    _end_unproven(context, run_id, ending)
    return [poll.delivery.ticket.mark for poll in ended]


def _revived(context: AppContext, run: Record, steps: list[AttemptRecord]) -> Iterator[Attempt]:
    for start in range(0, len(steps), _PAGE):
        names = {records.MESSAGE + one.step_key: one for one in steps[start : start + _PAGE]}
        saved = context.store.blobs(run.head.id, [*names])
        for name, step in names.items():
            with suppress(MissingKey):  # Left to a worker that has the key.
                yield orphans.revive(context, run, step.step_key, saved.get(name), claimed=False)


def _call_errbacks(context: AppContext, run: Record, ending: Ending) -> None:
    """Those that a failure of any open step would call. The steps of a halted run call none."""
    called: set[str] = set()
    steps = [step for _, step in run.open_attempts() if not (step.is_publisher or step.is_resume)]
    # A worker may have met the halt first, and closed its step with the halt's error.
    closed = (run.latest(step_key) for step_key, state in run.step_states.items() if not state.open)
    steps += [one for one in closed if one.error and one.error.type == type(ending.error).__name__]
    # The workflow of a step whose items are redone has gone on long since.
    for attempt in _revived(context, run, [one for one in steps if not one.redo]):
        with Contained("call the errbacks of", attempt.name, attempt.id):
            due = {canvas.errback_key(one): one for one in _errbacks_around(attempt)}
            request = copy.copy(attempt.live_request)
            request.errbacks = [one for name, one in due.items() if name not in called]
            called.update(due)
            schema = addons.schema_of(context, attempt.delivery.request)
            with schema, sending_as(Sender(context, parent=run.head.id)):
                errbacks.call(context, attempt.delivery.backend, request, ending.error, None)


def _errbacks_around(attempt: Attempt) -> Iterator[Sig]:
    live, own = attempt.live_request, attempt.chord_slot
    yield from canvas.listed(live.errbacks)
    if attempt.delivery.is_poll and live.args:
        own = canvas.chord_slot_of(live.args[0], None, live.args[1])
    for slot, _ in canvas.chords_around(attempt.following(), own):
        yield from canvas.errbacks_of(slot.body)


def _take(attempt: Attempt) -> bool:
    """From the broker, or from the worker at which it waits. Its message will not run."""
    context, (run, step_key, number, *_) = attempt.context, attempt.delivery.ticket
    if tickets.PLAN in attempt.delivery.ticket.flags and attempt.delivery.content:
        attempt.claim(waiting=True, spool=False)  # Which tells the journal what follows it.
    verdict = context.store.begin_ending(run, step_key, number, attempt.owner, context.lease, "")
    attempt.hold_as(attempt.owner, verdict)
    return verdict.granted


def may_have_run(run: Record, step: AttemptRecord) -> bool:
    """Of a step that waits: it has begun before, the journal has missed part of its run, or a
    worker without failwell may have taken it.
    """
    shared = "shared" in run.get(records.STALLED)
    return bool(step.start) or run.finish_by == records.SWEEP or shared


def take_up(context: AppContext, run: Record, step_key: str) -> bool:
    """For a step whose halter died with it. False if it has run after all."""
    attempt = orphans.revive(context, run, step_key)
    ending = _ending_for(attempt, run, halts.ending_of(context, run.head.id))
    if ending and orphans.take(attempt, attempt.owner):
        conclude(attempt, ending)
    return bool(ending)


def _ending_for(attempt: Attempt, run: Record, ending: Ending) -> Ending | None:
    record = attempt.record
    with Contained("read the result of", attempt.name, attempt.id, but_outages=True):
        stored = results.read(attempt.context, attempt.name, attempt.id)
        if stored.succeeded and stored.stored_since(run.head.created) and not record.redo:
            return None  # It has run unrecorded, and the sweeper will close it.
    if may_have_run(run, record):
        if ending.step_state == "failed" or run.is_undoing:
            ending = replace(ending, step_state="lost")
        elif record.undo:
            attempt.note(interrupted=True)
    # If its message turns up, a worker ends it again, and saves that message for a resume.
    unsaved = record.state == "queued" and (record.unsaved or record.unreadable)
    return replace(ending, returnable=bool(unsaved))


def _end_poll(poll: Attempt, run: Record, ending: Ending) -> bool:
    """As if it had looked once more. False if it is left to another."""
    if run.finish_by == records.SWEEP:
        with Contained("read the result of", poll.name, poll.id, but_outages=True):
            stored = results.read(poll.context, poll.name, poll.id)
            since = run.get(records.RESUMED).get("at") or run.head.created
            if stored.succeeded and stored.stored_since(since):
                return False  # It may have sent the body unrecorded. The sweeper will close it.
    if not _take(poll):
        return False
    if (live := poll.live_request).args:
        with sending_as(poll), chords.polled_by(poll):
            chords.fail(poll.context, poll.delivery.backend, live.args[1], ending.error)
    found_bad_member = poll.record.chord_failed and not poll.body.join_error
    conclude(poll, Succeeded() if found_bad_member else ending)
    return True


def _end_unproven(context: AppContext, run_id: str, ending: Ending) -> None:
    """No step is open, and the journal has missed what became of the rest."""
    store = context.store
    run = store.load(run_id)
    if not run or run.open or run.head.state != "running" or not run.cancelled:
        return
    if finish.finish(context, store, run_id, run):
        return
    assembly = assemble(run)
    pending = {step.id: step.task for step in assembly.run.steps if step.state == "pending"}
    first = [one for one in pending if pending.keys().isdisjoint(assembly.graph.before(one))]
    change = Change()
    for step_id in first or ["unknown"]:
        change.fields[records.GUESSED + digest(step_id)] = AttemptRecord(
            id=step_id,
            task=pending.get(step_id, "celery.group"),
            state="lost" if ending.calls_errbacks else "cancelled",
            error=Error(type(ending.error).__name__, str(ending.error)),
            gap="The journal missed whether a step ran.",
        ).dump()
    if store.update(run_id, change, run.version):
        finish.finish(context, store, run_id)
