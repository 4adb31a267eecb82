"""Notes a step's failed items, or its allowed failure, before it passes its work on.

If its close is never heard, a stored result or a successor would make it a whole success.
"""

from dataclasses import replace
from typing import cast

from failwell.core import records
from failwell.core.attempts import AttemptRecord, AttemptState, Loops, changed
from failwell.core.records import Record
from failwell.engine import addons, saving
from failwell.engine.containment import Contained
from failwell.engine.partial import carried
from failwell.engine.step.attempt import Attempt
from failwell.store.interface import Change


def note_failed_items(attempt: Attempt, returned: bool) -> None:
    tally = attempt.tally
    if returned:
        tally.wind_up()  # It may have returned from inside a loop.
    if not (attempt.journal and (loops := tally.summary())):
        return
    if tally.checkpoints:
        tally.checkpoints.close()
    fields = {records.PROGRESS + attempt.delivery.ticket.key: records.dump(loops)}
    done = attempt.kept(records.CHECKPOINT)
    if not attempt.update_run(Change(fields={**fields}, blobs={**done})):
        attempt.spool_claim(fields, done)
        if returned and not attempt.record.redo:
            ended = changed(_bare(attempt, "succeeded"), loops=loops)
            attempt.outbox.carry(carried.pack(ended, done))


def note_allowed(attempt: Attempt, state: AttemptState) -> None:
    error = attempt.record.error and replace(attempt.record.error, traceback=None)
    note = records.dump({"state": state, "error": error and vars(error)})
    change = Change(fields={records.ALLOWED + attempt.delivery.ticket.key: note})
    if attempt.journal and not attempt.update_run(change):
        ended = changed(_bare(attempt, state), allowed=True, error=error)
        attempt.outbox.carry(carried.pack(ended, {}))


def _bare(attempt: Attempt, state: AttemptState) -> AttemptRecord:
    number = attempt.record.attempt_number
    return AttemptRecord(id=attempt.id, task=attempt.name, state=state, attempt_number=number)


def store(attempt: Attempt, with_result: bool) -> None:
    """Before the step's result, or its word to a chord. An outage holds those up too."""
    if (note := attempt.outbox.note) and (with_result or attempt.chord_slot):
        attempt.outbox.note_dispatched()
        with Contained("store a note on", attempt.name, attempt.id, but_outages=True):
            carried.store(attempt.context, attempt.delivery.ticket.run, attempt.id, note)


def recall(attempt: Attempt, run: Record | None) -> None:
    """Takes on what a dead process had noted. ``run`` may have been read before it did."""
    journal, ticket = attempt.journal, attempt.delivery.ticket
    if journal is None or attempt.delivery.is_poll:
        return
    name = records.PROGRESS + ticket.key
    if not (run and name in run.fields):
        # The spool first, since a replay deletes only what the journal has.
        for claim in journal.spool.claims(ticket.run, ticket.step_key):
            if name in claim.fields:
                _take_on(attempt, records.loops_in(claim.fields[name]), claim.blobs)
                return
        # A successor is sent after the note, so a record that has the one has the other.
        if not (run and any(one.sender == ticket.key for one in run.attempts.values())):
            run = journal.ask(lambda store: store.load(ticket.run), probe=True, reads=True)
    if run and (loops := run.get(name)):
        _take_on(attempt, cast(Loops, loops), {})
        return
    if run is None:
        attempt.needs(records.FINISH)  # Which reads them, if there are any.
        _keep_message(attempt)
    _recall_carried(attempt, run)


def _recall_carried(attempt: Attempt, run: Record | None) -> None:
    context, notes = attempt.context, carried.Notes()
    found = [note] if (note := run and run.carried.get(attempt.id)) else []
    schema = addons.schema_of(context, attempt.delivery.request)
    with schema, Contained("read a note on", attempt.name, attempt.id, but_outages=True):
        notes = carried.read(context, [carried.result_id(attempt.delivery.ticket.run, attempt.id)])
    for one in (*found, *notes.attempts):
        if one.attempt_number >= attempt.record.attempt_number:
            attempt.needs(records.SWEEP)  # Which gathers it.
            if one.loops and not one.gap:
                _take_on(attempt, one.loops, notes.blobs)


def _keep_message(attempt: Attempt) -> None:
    """Its close would drop what a redo needs."""
    delivery = attempt.delivery
    with Contained("keep the message of", attempt.name, attempt.id):
        if delivery.content:
            call = (attempt.context, delivery.message, delivery.request, attempt.record)
            saved, _ = saving.keep_message(*call, flags=delivery.ticket.flags)
            attempt.keep(records.MESSAGE + delivery.ticket.step_key, saved)


def _take_on(attempt: Attempt, loops: Loops, blobs: dict[str, bytes]) -> None:
    """So that its close keeps all that a redo needs."""
    attempt.note(loops=loops)
    for name, blob in blobs.items():
        if name.startswith(records.CHECKPOINT):
            attempt.keep(name, blob)
