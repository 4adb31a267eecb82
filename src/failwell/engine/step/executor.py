"""The life of a step in the process that runs it.

Celery's tracer runs the task, so ``execute`` hands over to it, and the hooks call back:
``run_body`` around the task's own code, and ``conclude`` as soon as Celery has stored a result or
is about to store a failure.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from celery import states
from celery.app.trace import TraceInfo
from celery.exceptions import Reject

from failwell.adapters import compat, pools
from failwell.context import logger
from failwell.core import causes, outcome
from failwell.core.outcome import Duplicate, Ending, Late, Outcome
from failwell.core.ticket import DEADLINE
from failwell.engine import stops
from failwell.engine.containment import Contained
from failwell.engine.joining import ahead
from failwell.engine.partial import notes
from failwell.engine.sending import current
from failwell.engine.start import deadlines
from failwell.engine.step import admission, chords, classify, orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude, run_hooks
from failwell.engine.step.outbox import Phase
from failwell.engine.stops import Halt
from failwell.engine.undo import keeping

T = TypeVar("T")


def execute(attempt: Attempt, trace: Callable[[], TraceInfo | None]) -> Halt | None:
    """Returns a ``Halt`` if the worker must be told that in place of the trace's result."""
    # 1. Claim the step in the journal.
    attempt, granted = _claim(attempt)
    reset = current.set(attempt)
    try:
        # 2. Admit it, unless it is a duplicate, overdue, cancelled, skipped or cannot run.
        timed = granted and DEADLINE in attempt.delivery.ticket.flags
        if timed and (overdue := deadlines.refusal(attempt)):
            return _halt(attempt, overdue)
        if refusal := admission.refusal(attempt) if granted else Duplicate():
            return _halt(attempt, refusal)
        # 3. Run it. Celery calls the body, sends what follows it, and stores its result.
        info = trace()
        # 4. Classify and conclude an ending that never reached the result backend.
        if not attempt.over:
            attempt.outbox.enter(Phase.AFTER)
            _conclude_traced(attempt, info)
        if info:
            _drop_frames(info.retval, attempt.body.error)
        return None
    except BaseException as error:
        return _escaped(attempt, error)
    finally:
        current.reset(reset)
        attempt.tally.wind_up()


def run_body(attempt: Attempt, body: Callable[[], T]) -> T:
    """Inside Celery's tracer. It returns only if the workflow is to go on with the value."""
    attempt.outbox.enter(Phase.BODY)
    try:
        if attempt.delivery.is_poll:
            with chords.polled_by(attempt):
                value = body()
        else:
            value = body()
    except BaseException as error:
        raise_instead(attempt, error)
        raise
    if attempt.record.undo:
        keeping.returned(attempt, value)
    insist(attempt, value)
    classify.note_value(attempt, value)
    if compat.POPS_CHAIN and attempt.live_request.chain:
        attempt.body.begin(compat.with_own_chain(attempt.live_request))
    attempt.outbox.enter(Phase.ONWARD)
    return value


def raise_instead(attempt: Attempt, error: BaseException) -> None:
    """Raises what Celery must see, unless that is what the task's code raised."""
    if attempt.given_up and not pools.is_theirs(error):
        raise _halt(attempt, Late()) from None
    if isinstance(error, Halt) or pools.is_theirs(error):
        return
    if attempt.body.due and error is not attempt.body.due:
        names = (attempt.name, attempt.id, type(error).__name__)
        logger.warning("Task %s[%s] raised %s after it had retried or replaced itself.", *names)
    _raise_swallowed(attempt)
    delivery = attempt.delivery
    if stop := stops.as_stop(attempt.context, delivery.task, error):
        with Contained("log the stop of", attempt.name, attempt.id):
            stops.log_stop(stop, delivery.task, attempt.id, delivery.redactor)
        ending = stops.ending_of(stop)
        halt = _halt(attempt, ending)
        run_hooks(attempt, ending, None)
        raise halt from None
    attempt.body.raised(failure := stops.as_failure(error) or error)
    if failure is not error:
        raise failure


def insist(attempt: Attempt, *value: object) -> None:
    """Before the body's value, retry or replacement goes on: raises unless it still may."""
    _raise_swallowed(attempt)
    if not attempt.commit(returned=bool(value)):
        attempt.body.returned(*value)
        raise _halt(attempt, Late())
    if attempt.tally.failed:
        with Contained("record the failed items of", attempt.name, attempt.id):
            notes.note_failed_items(attempt, returned=bool(value))


def _raise_swallowed(attempt: Attempt) -> None:
    """The body may have caught what was meant to end it."""
    if compat.pool_told_us_to_exit():
        raise SystemExit(1)
    if attempt.body.due:
        raise attempt.body.due


def _claim(attempt: Attempt) -> tuple[Attempt, bool]:
    """The attempt to run under, and whether it may run."""
    delivery, owner, handshake = attempt.delivery, attempt.owner, attempt.context.worker.handshake
    granted = attempt.claim() or attempt.claim_after_halt()
    if attempt.verdict is None and attempt.context.worker.knows_closed(delivery.ticket.mark):
        granted = False  # The journal is away, and would have refused it.
    elif not granted and delivery.queue:
        if ticket := admission.ticket_of_copy(attempt):
            attempt = Attempt(replace(delivery, ticket=ticket), owner)
            granted = attempt.claim()
        granted = granted or attempt.claim_as_redelivery()
    if not granted and delivery.ticket.join and admission.join_stands(attempt):
        granted = attempt.claim_past_fence()
    if granted and attempt.verdict and attempt.verdict.was_ending:
        granted = attempt.let_last_owner_close()
    if not granted and handshake:
        with Contained("look for the last process of", attempt.name, attempt.id):
            orphans.end_if_put_back(attempt)
    if not granted and delivery.ticket.resumed:
        with Contained("tell the chord for", attempt.name, attempt.id):
            ahead.count_again(attempt)
    if handshake and not delivery.acks_late:
        attempt.context.worker.note_claimed(owner)
    return attempt, granted


def _conclude_traced(attempt: Attempt, info: TraceInfo | None) -> None:
    if info is None:
        conclude(attempt, outcome.Succeeded())
    elif info.state == states.REJECTED:
        _conclude_rejected(attempt, info.retval)
    elif info.state in (states.IGNORED, states.RETRY):
        conclude(attempt, classify.ignored(attempt, info.retval))
    else:
        conclude(attempt, classify.failed(attempt, info.retval, None))


def _conclude_rejected(attempt: Attempt, reject: Reject) -> None:
    rejected = classify.rejected(attempt, reject)
    if conclude(attempt, rejected) and isinstance(rejected, Ending):
        run_hooks(attempt, rejected, None)


def _escaped(attempt: Attempt, error: BaseException) -> Halt:
    """Something raised outside the body: in one of the task's hooks, or in Celery itself."""
    if isinstance(error, Reject):
        _conclude_rejected(attempt, error)
    if pools.is_theirs(error) or isinstance(error, MemoryError | Reject):
        raise error
    logger.error("Task %s[%s] raised outside its body", attempt.name, attempt.id, exc_info=error)
    trace = causes.format_traceback(error)
    return _halt(attempt, outcome.failed(stops.as_failure(error) or error, trace))


def _halt(attempt: Attempt, ended: Outcome) -> Halt:
    """Concludes an attempt behind Celery's back."""
    conclude(attempt, ended)
    if attempt.record.allowed or attempt.record.state in ("succeeded", "skipped"):
        return Halt("succeeded")
    if isinstance(ended, Ending):
        return Halt("failed" if ended.calls_errbacks else "revoked")
    return Halt()


def _drop_frames(*errors: object) -> None:
    """An exception and the tracer's frame refer to each other, and so to some 200 KB.

    That would stay until a full garbage collection, which a pool process seldom has.
    """
    left = list(errors)
    while left:
        error = left.pop()
        if isinstance(error, BaseException) and error.__traceback__:
            BaseException.with_traceback(error, None)  # A frozen dataclass takes no assignment.
            left += (error.__cause__, error.__context__)
