"""Sends a chord's body, a replacement or a retry that the broker did not take at first.

The call is saved, and its step goes on as if it were sent. That step's close then waits for a
job. Whatever had gone out before is sent under the same step key, and so
runs once.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from celery.canvas import Signature
from celery.exceptions import ChordError

from failwell.adapters import compat
from failwell.adapters.outages import is_outage
from failwell.core import causes, outcome
from failwell.core.canvas import Sig
from failwell.core.outcome import Succeeded
from failwell.core.states import WENT_WRONG
from failwell.engine import addons
from failwell.engine.containment import Contained
from failwell.engine.sending import sending_as
from failwell.engine.step import chords, deferring, passing
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.engine.step.outbox import Phase
from failwell.errors import FailwellError
from failwell.store.interface import Change


def send_or_keep(
    attempt: Attempt, signature: Signature, args: Sequence[object], delay: Callable[..., object]
) -> object:
    """Around ``Signature.delay``, with which Celery sends a chord's body and a replacement."""
    if attempt.delivery.is_poll:
        chords.refuse_if_given_up(attempt)
    # Celery 5.6 takes a chord's id out of its options as it sends it.
    unsent = dict(signature.items(), options=dict(signature.options))
    try:
        return delay(signature, *args)
    except Exception as error:
        with Contained("defer the sending of", signature.task, signature.id):
            if deferring.keep_call(attempt, error, unsent, args):
                return signature.freeze()
        raise
    except SystemExit:
        if attempt.outbox.joining and not attempt.delivery.is_poll:
            with Contained("save the body", signature.task, signature.id):
                deferring.save_call(attempt, unsent, args)
        raise


def send(attempt: Attempt) -> None:
    """The job."""
    context, closing = attempt.context, attempt.record.closing
    assert closing is not None
    names = {group: deferring.call_name(attempt, group) for group in attempt.record.unsent}
    blobs = context.store.blobs(attempt.delivery.ticket.run, list(names.values()))
    schema = addons.schema_of(context, attempt.delivery.request)
    with schema, sending_as(attempt), compat.as_current(context.app):
        for group in sorted(names, reverse=True):
            signature: Sig = {}
            try:
                if blob := blobs.get(names[group]):
                    signature, args = context.payloads.decode_call(blob)
                    _publish(attempt, group, signature, args)
                elif not group:  # A body may have been sent by another member.
                    raise FailwellError("The journal has lost what this step had still to send.")
            except Exception as error:
                if not (is_outage(error) and deferring.defer_sending_again(attempt)):
                    _give_up(attempt, group, signature, error)
                return
    attempt.note(unsent=(), closing=None)
    attempt.close(*closing)
    attempt.update_run(Change(blobs=dict.fromkeys(blobs)))


def _publish(attempt: Attempt, group: str, signature: Sig, args: list[object]) -> None:
    given = signature.get("options") or {}
    options = {k: v for k, v in passing.inherited(attempt).items() if given.get(k) is None}
    outbox = attempt.outbox
    with outbox.in_join(group), outbox.during(Phase.ONWARD if group else Phase.HANDING_ON):
        attempt.context.app.signature(signature).apply_async(args, **options)


def _give_up(attempt: Attempt, group: str, body: Sig, error: Exception) -> None:
    """A body's call stays saved, for a resume to send."""
    context, closing = attempt.context, attempt.record.closing
    attempt.note(unsent=(), closing=None)
    if group and body:
        failure = ChordError(f"Callback error: {error!r}")
        failure.__cause__ = error
        poll = attempt.delivery.is_poll
        with chords.polled_by(attempt) if poll else chords.join_of(context, group, body):
            chords.fail(context, attempt.delivery.backend, body, failure)
        conclude(attempt, Succeeded())
    elif closing and closing[0] in WENT_WRONG:
        attempt.close(*closing)
    else:
        ending = outcome.failed(error, causes.format_traceback(error))
        conclude(attempt, replace(ending, allowable=False))
