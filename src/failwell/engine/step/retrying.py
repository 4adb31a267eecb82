"""Keeps the state RETRY from replacing a step's final result.

Celery sends a retry and only then stores RETRY, by when the retry may have ended. Nothing would
put the result back, so ``get()`` and a polling chord would wait for ever.
"""

from celery import states
from celery.backends.base import Backend
from celery.exceptions import Retry, SoftTimeLimitExceeded, WorkerLostError

from failwell.adapters.results import results_in
from failwell.context import logger
from failwell.core import causes, records
from failwell.core.redaction.redact import one_line
from failwell.engine import results
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase


def store_first(attempt: Attempt) -> None:
    """Just before the retry is sent. The retry matters more than its state, so this may fail."""
    context, backend = attempt.context, attempt.delivery.backend
    if not (
        attempt.body.retry_causes
        and results.stores_errors(context, attempt.name, attempt.delivery.request)
    ):
        return
    if results_in(backend).in_transaction():
        return  # The Retry is about to roll that back.
    cause = attempt.body.take_retry_cause()
    trace = None if cause is None else causes.format_traceback(cause)
    try:
        backend.store_result(attempt.id, cause, states.RETRY, trace, request=attempt.live_request)
    except Exception as error:
        if isinstance(error, SoftTimeLimitExceeded) and attempt.outbox.phase is not Phase.RETRY:
            raise  # With throw=False the body goes on, and its time is up.
        names = map(one_line, (attempt.name, attempt.id, repr(error)))
        logger.warning("Task %s[%s] retries, but could not store the state RETRY: %s", *names)


def is_too_late(backend: Backend, step_id: str, error: object) -> bool:
    """Whether to leave out the RETRY that Celery is about to store."""
    attempt = Attempt.current()
    if attempt and attempt.id == str(step_id):
        if attempt.body.stored_retry:
            return True
        overtaken = attempt.outbox.retried or attempt.outbox.handed_on
    else:
        # A cold shutdown says this of each task that it cuts off, even one that has just ended.
        overtaken = attempt is None and isinstance(error, Retry)
    return overtaken and results_in(backend).read(step_id).ready


def restore_ending(attempt: Attempt) -> None:
    """A worker that was given up in a pause may since have stored RETRY over the failure."""
    own = attempt.delivery.ticket
    run = attempt.may_have_stood_still and attempt.load_run()
    if run and records.LATE + own.key in run.fields:
        latest = run.latest(own.step_key)
        if (latest.attempt_number, latest.state) == (own.attempt_number, "lost"):
            error = WorkerLostError("Its worker stood still for longer than failwell_lease.")
            request = attempt.live_request
            results.store_by_id(
                attempt.context, attempt.id, attempt.name, states.FAILURE, error, request
            )
