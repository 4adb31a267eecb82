"""Ends an attempt, whoever saw it end: passes its outcome on, and then tells the journal.

The journal hears last. A process that dies half-way is found by the rescuer, which starts over.
"""

from dataclasses import replace

from billiard.einfo import ExceptionInfo
from celery import states

from failwell import points
from failwell.adapters import pools, sentry
from failwell.adapters.outages import is_outage
from failwell.context import logger
from failwell.core import causes, outcome, records
from failwell.core.attempts import AttemptState
from failwell.core.outcome import (
    Duplicate,
    Ending,
    Excused,
    HandedOn,
    Late,
    Outcome,
    Requeued,
    Retried,
    Skipped,
    Succeeded,
    Undelivered,
)
from failwell.core.redaction.redact import one_line
from failwell.engine import addons
from failwell.engine.containment import Contained
from failwell.engine.sending import sending_as
from failwell.engine.stalls import halts
from failwell.engine.start import overruns
from failwell.engine.step import deferring, passing, retrying
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase
from failwell.engine.undo import keeping
from failwell.store.interface import CRASHED, OVERTAKEN, RELEASED


def conclude(attempt: Attempt, claimed: Outcome) -> bool:
    """False if the attempt has not ended in that way: somebody else has ended it, for one."""
    if attempt.over:
        return False
    match ended := _as_it_stands(attempt, claimed):
        case Succeeded():
            return _succeed(attempt, ended)
        case Ending():
            with pools.holding_soft_limit(own=not attempt.outside):
                _end(attempt, ended)
        case Undelivered():
            _defer_or_fail(attempt, ended.ending)
        case Retried():
            _retry(attempt, ended)
        case HandedOn():
            deferring.close_when_sent(attempt, "replaced" if ended.replaced else "handed")
        case Requeued():
            # The main process has made no claim, and with no queue the step could never stall.
            attempt.note(destination=attempt.record.destination or attempt.delivery.destination)
            attempt.close("requeued", CRASHED if ended.crashed else RELEASED, keep_message=True)
        case Skipped():
            _skip(attempt, ended)
        case Excused():
            notes = ["Its process died after it had passed on its default."]
            attempt.note(allowed=True, error=ended.error, notes=notes)
            deferring.close_when_sent(attempt, ended.state)
        case Duplicate():
            text = "Task %s[%s] is dropped: it has already run, or its workflow has ended."
            logger.info(text, one_line(attempt.name), one_line(attempt.id))
            attempt.abandon()
        case Late():
            _late(attempt)
    return type(ended) is type(claimed)


def _as_it_stands(attempt: Attempt, claimed: Outcome) -> Outcome:
    """What else has happened may outrank what the caller saw."""
    if attempt.record.undo:
        keeping.keep(attempt)
    if isinstance(claimed, Succeeded) and (error := attempt.body.join_error):
        attempt.keep_value()
        ending = outcome.failed(error, causes.format_traceback(error))
        claimed = replace(ending, store_own=False, allowable=False)
    if not isinstance(claimed, Ending):
        return claimed
    if attempt.outbox.retried:
        return Retried()
    if not attempt.commit():
        return Late()
    if attempt.run_cancelled and claimed.step_state == "cancelled":
        halted = halts.ending_of(attempt.context, attempt.delivery.ticket.run)
        return replace(halted, returnable=claimed.returnable)
    return claimed


def _succeed(attempt: Attempt, success: Succeeded) -> bool:
    if success.close_with_result:
        return not attempt.record.unsent and attempt.close_by(success.close_with_result)
    record = attempt.record
    state: AttemptState = "broken" if record.chord_failed else "succeeded"
    deferring.close_when_sent(attempt, state, keep_message=record.chord_failed or record.cut)
    return True


def _end(attempt: Attempt, ending: Ending) -> None:
    delivery, record = attempt.delivery, attempt.record
    attempt.outbox.enter(Phase.AFTER)
    attempt.note(error=passing.describe(attempt, ending))
    halted = attempt.run_cancelled and not record.start
    if ending.celery_state == states.REVOKED or record.crashed_out or halted:
        # Before the result, whose reader may send the task again at once.
        started = bool(record.start) or ending.step_state == "stopped"
        addons.unlock(delivery.task, attempt.live_request, started)
    if not record.redo:
        with sending_as(attempt), addons.schema_of(attempt.context, delivery.request):
            passing.pass_on(attempt, ending)
    if attempt.over:
        return  # An outage has deferred it.
    ended_its_chord = attempt.record.chord_ended and not record.chord_ended
    if ended_its_chord and ending.calls_errbacks and not attempt.body.join_error:
        # A poll that has found a bad member is no second cause: a stop has called no errback.
        attempt.note(error=None)
        _succeed(attempt, Succeeded())
        return
    allowed = attempt.record.allowed
    status = records.RETURNABLE if ending.returnable and not allowed else records.CLOSED
    deferring.close_when_sent(attempt, ending.step_state, status, keep_message=not allowed)


def _defer_or_fail(attempt: Attempt, ending: Ending) -> None:
    """Either way the value is kept, so that the body need not run again."""
    with Contained("defer the result of", attempt.name, attempt.id):
        if attempt.keep_value() and is_outage(ending.error) and deferring.defer_value(attempt):
            return
    conclude(attempt, replace(ending, allowable=False))


def _skip(attempt: Attempt, skip: Skipped) -> None:
    notes = ["An allowed failure before it gave the default in its place."]
    attempt.note(notes=notes, skipped_by=skip.scope.id)
    addons.unlock(attempt.delivery.task, attempt.live_request, started=False)
    try:
        passing.give_default(attempt, skip.scope)
    except Exception as error:
        ending = outcome.failed(error, causes.format_traceback(error))
        with Contained("defer the default of", attempt.name, attempt.id):
            if is_outage(error) and deferring.defer_ending(attempt, ending):
                return
        conclude(attempt, ending)
    else:
        deferring.close_when_sent(attempt, "skipped")


def _retry(attempt: Attempt, retry: Retried) -> None:
    if retry.cause:
        attempt.note(error=passing.describe(attempt, retry.cause))
    if attempt.outbox.unsent_retry:
        deferring.defer_retry(attempt)
        return
    deferring.close_when_sent(attempt, "retried")
    with Contained("look for an earlier ending for", attempt.name, attempt.id):
        retrying.restore_ending(attempt)


def _late(attempt: Attempt) -> None:
    text = "Task %s[%s] finished late: it had already been ended, so it continues nothing."
    logger.warning(text, one_line(attempt.name), one_line(attempt.id))
    with Contained("keep the value of", attempt.name, attempt.id):
        overruns.note_finished(attempt)
    attempt.close("late", OVERTAKEN)
    with Contained("tell the run of", attempt.name, attempt.id):
        keeping.finished_late(attempt)


def go_on(attempt: Attempt, value: object) -> None:
    """Continues a workflow from a step's value, without running the step."""
    attempt.body.returned(value)
    try:
        passing.give_value(attempt, value)
    except Exception as error:
        conclude(attempt, Undelivered(outcome.failed(error)))
    else:
        conclude(attempt, Succeeded())


def run_hooks(attempt: Attempt, ending: Ending, einfo: ExceptionInfo | None) -> None:
    """The task's own hooks, for the endings where Celery leaves them out."""
    points.reach("before hooks")
    task, live = attempt.delivery.task, attempt.live_request
    if task is None:
        return
    call = (attempt.id, live.args, live.kwargs, einfo)
    hooks = [(task.on_failure, (ending.error, *call))] if ending.calls_errbacks else []
    task.request_stack.push(live)
    try:
        for hook, args in [*hooks, (task.after_return, (ending.celery_state, ending.error, *call))]:
            try:
                with addons.schema_of(attempt.context, attempt.delivery.request):
                    hook(*args)
            except BaseException as error:
                if pools.is_theirs(error):
                    raise
                logger.exception("%s of %s[%s] raised", hook.__name__, attempt.name, attempt.id)
        if ending.step_state == "stopped":
            with Contained("tell Sentry of the stop of", attempt.name, attempt.id):
                sentry.note_stop(task)
    finally:
        task.request_stack.pop()
