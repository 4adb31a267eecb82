"""A step that was running at its run's deadline finishes, and the journal keeps what came of it."""

from kombu.exceptions import EncodeError

from failwell.core import records
from failwell.core import ticket as tickets
from failwell.engine import addons
from failwell.engine.step.attempt import Attempt
from failwell.engine.undo import keeping
from failwell.store.interface import Change


def note_finished(attempt: Attempt) -> None:
    """For an attempt that is late. Until this is written, a resume cannot tell what it has done."""
    delivery, body = attempt.delivery, attempt.body
    ticket, name = delivery.ticket, records.OVERRUN + delivery.ticket.key
    run = tickets.DEADLINE in ticket.flags and attempt.load_run()
    if not run or name not in run.fields:
        return
    if run.latest(ticket.step_key).attempt_number != ticket.attempt_number:
        return
    addons.unlock(delivery.task, attempt.live_request, started=False)
    change = Change(fields={name: None})
    change.blobs.update(keeping.keep(attempt) if attempt.record.undo else {})
    attempt.tally.wind_up()
    if loops := attempt.tally.summary():
        # Not in its record, which whoever took the step may yet write.
        change.fields[records.PROGRESS + ticket.key] = records.dump(loops)
    if body.has_value and tickets.UNSAVED not in ticket.flags and not attempt.record.redo:
        live, sent = vars(attempt.live_request), delivery.request
        # A resume would go on as its message says, which the task has overruled.
        if any(live.get(part) != sent.get(part) for part in ("chain", "callbacks")):
            return
        try:
            value = attempt.context.payloads.encode_value(body.value, delivery.message.serializer)
        except EncodeError:
            return
        change.blobs[records.VALUE + ticket.step_key] = value
    attempt.update_run(change)
