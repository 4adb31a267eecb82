"""From what Celery says of a task that has run, to its outcome."""

from dataclasses import replace

from celery import states
from celery.exceptions import Ignore, Reject, WorkerLostError
from kombu.exceptions import EncodeError

from failwell.adapters.outages import is_outage
from failwell.adapters.results import results_in
from failwell.adapters.results.base import StoredResult
from failwell.core import canvas, causes, outcome, records
from failwell.core.exceptions import message_of
from failwell.core.outcome import (
    Ending,
    HandedOn,
    Outcome,
    Requeued,
    Retried,
    Succeeded,
    Undelivered,
)
from failwell.engine.containment import Contained
from failwell.engine.sending import now
from failwell.engine.step import passing
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase
from failwell.store.interface import Change


def note_value(attempt: Attempt, value: object) -> None:
    """Just before Celery passes on what the body returned. Raises if it could not store that."""
    live, request = attempt.live_request, attempt.delivery.request
    if live.chain or live.callbacks:
        _check_storable(attempt, value)
    attempt.body.returned(value)
    if attempt.record.start > now() + 1000:
        _follow_clock(attempt)
    if live.chain != request.get("chain") or live.callbacks != request.get("callbacks"):
        attempt.outbox.note_rerouted()
        with Contained("end the steps that were cut off for", attempt.name, attempt.id):
            planned, left = canvas.following(attempt.id, request).leaves, attempt.following().ids
            if planned and planned[-1].id not in left and not attempt.outbox.handed_on:
                passing.cut(attempt, [leaf for leaf in planned if leaf.id not in left])


def _follow_clock(attempt: Attempt) -> None:
    """The clock has stepped back, so the step's result would seem older than its start."""
    attempt.note(start=now())
    name = records.attempt_field(attempt.delivery.ticket.step_key, attempt.record.attempt_number)
    attempt.update_run(Change(fields={name: attempt.record.dump()}))


def _check_storable(attempt: Attempt, value: object) -> None:
    """Celery sends the next step first, so a result that it cannot store would fail too late."""
    if value is None or type(value) in (str, int, float, bool):
        return
    backend = attempt.delivery.backend
    if not results_in(backend).enabled or passing.ignores_result(attempt):
        return
    try:
        backend.encode(backend.prepare_value(value))
    except EncodeError:
        # Some backends store with another serializer than they name. This raises if it cannot.
        backend.store_result(attempt.id, value, states.SUCCESS, request=attempt.live_request)


def failed(attempt: Attempt, error: BaseException, trace: str | None) -> Outcome:
    """Celery is marking the step as failed."""
    outbox, task = attempt.outbox, attempt.delivery.task
    onward = outbox.phase is Phase.ONWARD and not isinstance(error, EncodeError)
    if not onward and attempt.body.error is not None:
        error = attempt.body.error
    acks = getattr(task, "acks_on_failure", getattr(task, "acks_on_failure_or_timeout", True))
    returnable = attempt.delivery.acks_late and not acks
    ending = replace(outcome.failed(error, trace), returnable=returnable)
    # A result that the backend refuses is the step's own failure, unless it has gone on.
    if onward and (outbox.children.records or not outbox.dispatched or is_outage(error)):
        return Undelivered(ending)
    return ending


def failed_outside(error: BaseException, trace: str | None) -> Ending:
    """The worker's main process is marking the step as failed."""
    lost = not isinstance(error, Exception) or isinstance(error, WorkerLostError)
    return (outcome.lost if lost else outcome.failed)(error, trace)


def revoked(reason: str, asked_to_terminate: bool) -> Ending:
    if reason == "terminated" and not asked_to_terminate:
        # Celery says so too of a shutdown, and of a signal that came too late for another task.
        return outcome.lost(WorkerLostError("Its process was shut down while it ran."))
    return outcome.expired() if reason == "expired" else outcome.revoked(reason)


def rejected(attempt: Attempt, reject: Reject) -> Outcome:
    delivery = attempt.delivery
    if reject.requeue and delivery.acks_late:
        return Requeued()
    if isinstance(reject.reason, BaseException):
        reject.__cause__ = reject.__cause__ or reject.reason
    # Only a message that is still unacknowledged can be dead-lettered. A poll that has already
    # failed its chord must not come back and fail it again.
    returnable = delivery.acks_late and not delivery.is_poll
    return replace(outcome.failed(reject, causes.format_traceback(reject)), returnable=returnable)


def ignored(attempt: Attempt, error: BaseException) -> Outcome:
    """The body raised ``Ignore``, or a ``Retry``."""
    if attempt.outbox.retried or attempt.outbox.handed_on:
        if isinstance(error, Ignore):
            return HandedOn(attempt.body.replaced)
        cause = getattr(error, "exc", None)
        return Retried(outcome.failed(cause) if cause else None)
    try:
        stored = results_in(attempt.delivery.backend).read(attempt.id)
    except Exception as unread:
        stored = StoredResult(states.FAILURE, unread, causes.format_traceback(unread))
        if is_outage(unread):
            attempt.note(gap="The result backend was away when a step that raised Ignore ended.")
            stored = StoredResult(states.PENDING)
    # What the task stored decides, and stays as it is.
    if stored.succeeded:
        passing.after_stored_success(attempt, stored.value)
        return Succeeded()
    if stored.state == states.FAILURE:
        ending = outcome.failed(stored.value, stored.traceback)
    elif stored.state == states.REVOKED:
        ending = outcome.revoked(str(stored.value))
    else:
        reason = message_of(error) or f"{attempt.name} raised {type(error).__name__}"
        ending = outcome.stopped(reason, error)
    return replace(ending, store_own=False)
