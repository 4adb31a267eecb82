"""Turns what is left of an attempt into a job, because the result backend or the broker is away."""

from collections.abc import Sequence
from typing import Literal

from kombu.exceptions import EncodeError

from failwell.adapters.outages import is_outage
from failwell.context import logger
from failwell.core import records
from failwell.core.attempts import AttemptState
from failwell.core.canvas import Sig
from failwell.core.exceptions import flatten
from failwell.core.outcome import Ending
from failwell.core.payloads import SavedEnding
from failwell.core.redaction.redact import one_line
from failwell.core.ticket import digest
from failwell.engine import saving
from failwell.engine.containment import Contained
from failwell.engine.sending import now
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase
from failwell.store.interface import Change

#: In milliseconds: when to try again.
MIN_DELAY = 2000
MAX_DELAY = 60_000
#: A broker that takes no message for this long fails the step, since it may be refusing it.
BROKER_PATIENCE = 300_000
#: Nothing waits for longer, since what looks like an outage may be a refusal that never ends.
PATIENCE = 86_400_000


def defer_ending(attempt: Attempt, ending: Ending) -> bool:
    """False if there is no journal to hand it to, or it has waited for long enough."""
    if not _may_wait(attempt, PATIENCE):
        return False
    delivery = attempt.delivery
    error = flatten(ending.error, delivery.redactor, delivery.backend.plain_exception)
    whole = SavedEnding(
        step=ending.step_state,
        state=ending.celery_state,
        traceback=ending.traceback,
        store_own=ending.store_own,
        returnable=ending.returnable,
        error=error,
    )
    kept = saving.ending_to_keep(delivery.redactor, whole)
    _defer(attempt, "ending", attempt.context.payloads.encode_ending(kept), ending.returnable)
    return True


def defer_value(attempt: Attempt) -> bool:
    """For a value that the attempt has kept. False if the step must fail instead."""
    if waits := _may_wait(attempt, PATIENCE if attempt.outbox.dispatched else BROKER_PATIENCE):
        _defer(attempt, "value")
    return waits


def keep_retry(attempt: Attempt, error: Exception, call: Sequence[object]) -> bool:
    """Takes on a retry that could not be sent. False if the step must fail instead."""
    if not (is_outage(error) and _may_wait(attempt, BROKER_PATIENCE)):
        return False
    try:
        packed = attempt.context.payloads.encode_retry(call, attempt.delivery.message.serializer)
    except EncodeError:
        return False
    outgoing = dict(zip(("args", "kwargs", "options"), call, strict=True), task=attempt.name)
    if saving.why_not_to_keep(
        attempt.context, outgoing, len(packed), attempt.delivery.ticket.flags
    ):
        return False
    attempt.outbox.keep_retry(packed)
    return True


def defer_retry(attempt: Attempt) -> None:
    _defer(attempt, "retry", attempt.outbox.unsent_retry)


def keep_call(attempt: Attempt, error: Exception, signature: Sig, args: Sequence[object]) -> bool:
    """Takes on a chord's body, or what the step hands on to. False if ``error`` must stand."""
    outbox, group = attempt.outbox, attempt.outbox.joining
    ours = outbox.phase is not Phase.AFTER if group else outbox.phase is Phase.HANDING_ON
    if attempt.over or not ours or group in attempt.record.unsent or not is_outage(error):
        return False
    if not (_may_wait(attempt, BROKER_PATIENCE) and save_call(attempt, signature, args)):
        return False
    attempt.note(unsent=[*attempt.record.unsent, group])
    if group:
        attempt.keep_value()
    else:
        outbox.sent_unnoted(attempt.id)
    return True


def save_call(attempt: Attempt, signature: Sig, args: Sequence[object]) -> bool:
    context, group = attempt.context, attempt.outbox.joining
    serializer = signature["options"].get("serializer") or attempt.delivery.message.serializer
    try:
        packed = context.payloads.encode_call(signature, args, serializer)
    except EncodeError:
        return False
    if saving.why_not_to_keep(context, signature, len(packed), attempt.delivery.ticket.flags):
        return False
    name = call_name(attempt, group)
    # A body at once, since Celery is about to clear the count that could make it again.
    if not (group and attempt.update_run(Change(blobs={name: packed}))):
        attempt.keep(name, packed)
    return True


def call_name(attempt: Attempt, group: str) -> str:
    return records.UNSENT + (digest(group) if group else attempt.delivery.ticket.step_key)


def close_when_sent(
    attempt: Attempt, state: AttemptState, status: str = records.CLOSED, keep_message: bool = False
) -> None:
    """Closes the attempt, or leaves that to the job that sends what ``keep_call`` took on."""
    if attempt.record.unsent and not attempt.outbox.retried:
        with Contained("defer the sending of", attempt.name, attempt.id):
            attempt.note(closing=(state, status, keep_message))
            _defer(attempt, "call")
            attempt.outbox.enter(Phase.AFTER)
            return
    attempt.close(state, status, keep_message)


def defer_sending_again(attempt: Attempt) -> bool:
    if waits := _may_wait(attempt, BROKER_PATIENCE):
        _defer(attempt, "call")
    return waits


def _waited(attempt: Attempt) -> int:
    return now() - (attempt.record.deferred_since or now())


def _may_wait(attempt: Attempt, patience: int) -> bool:
    return attempt.journal is not None and _waited(attempt) <= patience


def _defer(
    attempt: Attempt,
    kind: Literal["ending", "value", "retry", "call"],
    payload: bytes = b"",
    returnable: bool = False,
) -> None:
    """``returnable`` says that the task wants the broker to bring its message back."""
    if closing := attempt.record.closing:
        returnable = returnable or closing[1] == records.RETURNABLE
    if payload:
        attempt.keep(records.DEFERRED + attempt.delivery.ticket.step_key, payload)
    attempt.note(deferred=kind, deferred_since=attempt.record.deferred_since or now())
    attempt.hand_over(min(max(MIN_DELAY, _waited(attempt) // 4), MAX_DELAY), returnable)
    logger.warning(
        "Task %s[%s] has ended, but the result backend or the broker is away. A worker will pass "
        "that on when it is back.",
        one_line(attempt.name),
        one_line(attempt.id),
    )
