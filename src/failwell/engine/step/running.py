"""A step in the process that runs it: whether it starts, and what its way of ending means."""

import time
from dataclasses import replace
from typing import Any, Literal

from celery import states
from celery.exceptions import Ignore, Reject, WorkerLostError, WorkerShutdown, WorkerTerminate
from kombu.exceptions import EncodeError

from failwell import points
from failwell.adapters import compat, sentry
from failwell.context import AppContext, logger
from failwell.core import canvas, causes, records
from failwell.core import outcome as endings
from failwell.core.exceptions import message_of
from failwell.core.marks import Scope
from failwell.core.outcome import Ending
from failwell.core.redaction.redact import Redactor, one_line, shorten
from failwell.engine import addons, results, saving
from failwell.engine.containment import STEERING, Contained
from failwell.engine.sending import now
from failwell.engine.step import deferring, settle
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.step_sender import Phase
from failwell.errors import Stop, TaskExited
from failwell.settings import BEATS_PER_LEASE
from failwell.store.interface import RELEASED, Change


class Halt(Ignore):
    """Tells Celery that failwell has ended the step. The argument is the event for monitors."""

    def __init__(self, event: Literal["revoked", "failed", "succeeded", ""] = "") -> None:
        super().__init__(event)


class _Declared(Stop):
    """Stands for an exception that ``stop_on`` names."""


# Before the body


def claim(attempt: Attempt, **options: bool) -> bool:
    """Whether the step may run. A fault of our own must not keep it from that."""
    with Contained("record the start of", attempt.name, attempt.id):
        return attempt.verdict.granted if attempt.verdict else attempt.claim(**options)
    attempt.journal = None
    return True


def start(attempt: Attempt, granted: bool) -> Halt | None:
    """Given the answer to the step's claim, returns a ``Halt`` if it must not run."""
    if not granted:
        attempt.over = True
        logger.info(
            "Task %s[%s] is dropped: it has already run, or its workflow has ended.",
            one_line(attempt.name),
            one_line(attempt.id),
        )
        return Halt()
    if attempt.cancelled and attempt.name != canvas.UNLOCK:
        attempt.row.pop("start", None)
        settle.settle(attempt, endings.cancelled())
        return Halt("revoked")
    if attempt.verdict and attempt.verdict.deaths and (crashes := _too_many_crashes(attempt)):
        settle.settle(attempt, crashed_out(attempt, crashes))
        return Halt("failed")
    if attempt.scopes and (scope := _scope_to_skip(attempt)):
        attempt.row.pop("start", None)
        attempt.row["notes"] = ["An allowed failure before it gave the default in its place."]
        addons.unlock(attempt.task, attempt.live_request, started=False)
        settle.stand_in(attempt, scope)
        attempt.close("skipped")
        return Halt("succeeded")
    if refusal := saving.missing_arguments(attempt.request):
        attempt.row.pop("start", None)
        settle.settle(attempt, endings.failed(refusal))
        return Halt("failed")
    if attempt.name == canvas.UNLOCK and _header_never_sent(attempt):
        error = RuntimeError("The chord's header was not sent in full; the run's report says why.")
        settle.settle(attempt, endings.failed(error))
        return Halt("failed")
    return None


def crashed_out(attempt: Attempt, crashes: int) -> Ending:
    attempt.row["crashed_out"] = True
    text = f"Its process died {crashes} times, so it is not run again (failwell_max_crashes)."
    error = WorkerLostError(text)
    names = map(one_line, (attempt.name, attempt.id, text))
    logger.error("Task %s[%s] is lost. %s", *names, exc_info=(type(error), error, None))
    sentry.capture(error)
    return endings.lost(error)


def _too_many_crashes(attempt: Attempt) -> int:
    """A delivery that never ended is no crash while its worker lives: it may only be slow."""
    context, journal = attempt.context, attempt.context.journal
    deaths = attempt.verdict.deaths.split() if attempt.verdict else []
    if journal is None or len(deaths) < context.settings.max_crashes:
        return 0
    before = journal.ask(lambda store: store.workers()) or {}
    alive = {worker_id for worker_id in deaths if worker_id == context.worker_id}
    unsure = {worker_id for worker_id in deaths if worker_id in before} - alive
    # A worker that died a moment ago still has its lease, but its beat has stopped.
    deadline = time.monotonic() + 2.5 * context.settings.lease / BEATS_PER_LEASE
    while unsure and time.monotonic() < deadline:
        time.sleep(0.1)
        after = journal.ask(lambda store: store.workers())
        beating = {
            worker_id
            for worker_id in unsure
            if after is None or after.get(worker_id, before[worker_id]) != before[worker_id]
        }
        alive, unsure = alive | beating, unsure - beating
    crashes = sum(worker_id not in alive for worker_id in deaths)
    return crashes if crashes >= context.settings.max_crashes else 0


def _scope_to_skip(attempt: Attempt) -> Scope | None:
    ticket = attempt.ticket
    entered: list[Scope] = [scope for scope in attempt.scopes if not scope.first]
    record = None
    if entered and ticket.join:
        record = _record(attempt)
    for scope in entered[::-1]:
        tripped = record and f"{records.TRIPPED}{ticket.join}:{scope.id}" in record.fields
        if tripped or scope.id == ticket.skip:
            return scope
    return None


def _header_never_sent(attempt: Attempt) -> bool:
    """Asked at ever longer intervals, since a healthy chord may poll for hours."""
    polls = attempt.request.get("retries") or 0
    if polls < 2 or polls & (polls - 1):
        return False
    record = _record(attempt)
    return bool(record and "broken" in record.fields)


def _record(attempt: Attempt) -> records.Record | None:
    journal = attempt.context.journal
    return journal.ask(lambda store: store.load(attempt.ticket.run)) if journal else None


# The body's ending


def is_own_exit(error: BaseException) -> bool:
    """Whether the task's code chose to exit, and not the pool or the worker."""
    return (
        isinstance(error, SystemExit)
        and not isinstance(error, WorkerShutdown | WorkerTerminate)
        and not compat.pool_told_us_to_exit()
    )


def is_celerys(error: BaseException) -> bool:
    """Whether it is how Celery steers or ends a task, which nothing may take for its own."""
    if isinstance(error, Exception):
        return isinstance(error, STEERING)
    if isinstance(error, SystemExit):
        return not is_own_exit(error)
    pools = ("gevent", "greenlet", "eventlet")
    return isinstance(error, KeyboardInterrupt) or type(error).__module__.startswith(pools)


def as_stop(context: AppContext, task: Any, error: BaseException) -> Stop | None:
    """The stop that an exception stands for, if any."""
    if isinstance(error, Stop):
        return error
    if is_celerys(error) or not isinstance(error, context.stop_on(task)):
        return None
    name, text = type(error).__name__, message_of(error)
    if isinstance(error, SystemExit):
        stop = _Declared(text if isinstance(error.code, str) else f"{name}({text})")
    else:
        stop = _Declared(f"{name}: {text}" if text else name)
    stop.__cause__ = error
    return stop


def origin(stop: Stop) -> BaseException:
    """What the user's code raised."""
    return stop.__cause__ if isinstance(stop, _Declared) and stop.__cause__ else stop


def as_failure(error: BaseException) -> TaskExited | None:
    """An ordinary failure for what would otherwise take the pool process down."""
    if isinstance(error, Exception) or is_celerys(error):
        return None
    exited = TaskExited(error.code if isinstance(error, SystemExit) else repr(error))
    exited.__cause__ = error
    return exited


def log_stop(
    stop: Stop, task: Any, step_id: object, redactor: Redactor, what: str = "stopped"
) -> None:
    if not logger.isEnabledFor(stop.level):
        return
    where = causes.raised_at(origin(stop), type(task).__module__)
    place = (
        f"{where[0].f_code.co_filename}:{where[1]} in {where[0].f_code.co_name}" if where else "?"
    )
    reason = shorten(redactor.scrub(stop.reason), causes.MESSAGE_LENGTH)
    who = "Loop" if task is None else f"Task {task.name}[{step_id}]"
    logger.log(stop.level, "%s %s: %s (at %s)", *map(one_line, (who, what, reason, place)))


def stopped(attempt: Attempt, stop: Stop) -> Halt:
    with Contained("log the stop of", attempt.name, attempt.id):
        log_stop(stop, attempt.task, attempt.id, attempt.redactor)
    ending = endings.stopped(stop.reason, origin(stop))
    settle.settle(attempt, ending)
    run_hooks(attempt, ending, None)
    return Halt("succeeded" if "allowed" in attempt.row else "revoked")


def run_hooks(attempt: Attempt, ending: Ending, einfo: Any) -> None:
    """The task's own hooks, for the endings where Celery leaves them out."""
    points.reach("before hooks")
    task, live_request = attempt.task, attempt.live_request
    if task is None:
        return
    call = (attempt.id, live_request.args, live_request.kwargs, einfo)
    hooks = [(task.on_failure, (ending.error, *call))] if ending.calls_errbacks else []
    task.request_stack.push(live_request)
    try:
        for hook, args in [*hooks, (task.after_return, (ending.state, ending.error, *call))]:
            try:
                with addons.schema_of(attempt.context, attempt.request):
                    hook(*args)
            except (Exception, Stop):
                logger.exception("%s of %s[%s] raised", hook.__name__, attempt.name, attempt.id)
    finally:
        task.request_stack.pop()


def insist(attempt: Attempt) -> None:
    """Raises ``Halt`` unless the step is still this attempt's to go on from."""
    if not settle.may_end(attempt):
        if not attempt.over:
            settle.came_late(attempt)
        raise Halt


def returned(attempt: Attempt, value: Any) -> None:
    """Decides whether the workflow goes on with the body's value. Raises if it does not."""
    insist(attempt)
    attempt.returned = [value]
    live_request, request = attempt.live_request, attempt.request
    if live_request.chain or live_request.callbacks:
        _check_storable(attempt, value)
    if attempt.row.get("start", 0) > now() + 1000:
        _follow_clock(attempt)
    if live_request.chain != request.get("chain") or live_request.callbacks != request.get(
        "callbacks"
    ):
        attempt.replan = True
        with Contained("end the steps that were cut off for", attempt.name, attempt.id):
            planned, left = canvas.following(attempt.id, request).leaves, attempt.following().ids
            if planned and planned[-1].id not in left and not attempt.handed_on:
                settle.cut(attempt, [leaf for leaf in planned if leaf.id not in left])
    attempt.phase = Phase.ONWARD


def _follow_clock(attempt: Attempt) -> None:
    """The clock has stepped back, so the step's result would seem older than its start."""
    ticket, attempt.row["start"] = attempt.ticket, now()
    row = records.dump(attempt.row | {"state": "running"})
    change = Change(fields={records.attempt_field(ticket.step_key, ticket.attempt_number): row})
    if attempt.journal:
        attempt.journal.ask(lambda store: store.update(ticket.run, change))


def _check_storable(attempt: Attempt, value: Any) -> None:
    """Celery sends the next step first, so a result that it cannot store would fail too late."""
    if value is None or type(value) in (str, int, float, bool):
        return
    backend, live_request = attempt.backend, attempt.live_request
    if compat.is_disabled(backend):
        return
    if live_request.ignore_result or (
        live_request.ignore_result is None and attempt.task.ignore_result
    ):
        return
    try:
        backend.encode(backend.prepare_value(value))
    except EncodeError:
        attempt.returned = []
        # Some backends store with another serializer than they name. This raises if it cannot.
        backend.store_result(attempt.id, value, states.SUCCESS, request=live_request)


def failed(attempt: Attempt, error: BaseException, trace: str | None) -> None:
    """Celery is marking the step as failed, in the process that ran it."""
    if attempt.phase is Phase.ONWARD and not isinstance(error, EncodeError):
        # The body succeeded; what failed is the passing on.
        with Contained("put off the result of", attempt.name, attempt.id):
            if endings.is_outage(error) and deferring.put_off_success(attempt):
                return
        # A result that the backend refuses is the step's own failure, unless it has gone on.
        if attempt.children or not attempt.storing or endings.is_outage(error):
            attempt.keep_value()
            attempt.scopes = []
    elif attempt.raised is not None:
        error = attempt.raised
    ending = endings.failed(error, trace)
    task = attempt.task
    acks = getattr(task, "acks_on_failure", getattr(task, "acks_on_failure_or_timeout", True))
    ending.returnable = attempt.acks_late and not acks
    settle.settle(attempt, ending)


def rejected(attempt: Attempt, reject: Reject) -> None:
    if reject.requeue and attempt.acks_late:
        attempt.close("requeued", RELEASED, keep_message=True)
        return
    if isinstance(reject.reason, BaseException):
        reject.__cause__ = reject.__cause__ or reject.reason
    ending = endings.failed(reject, causes.format_traceback(reject))
    # Only a message that is still unacknowledged can be dead-lettered. A poll that has already
    # failed its chord must not come back and fail it again.
    ending.returnable = attempt.acks_late and attempt.name != canvas.UNLOCK
    if settle.settle(attempt, ending):
        run_hooks(attempt, ending, None)


def ignored(attempt: Attempt, error: BaseException) -> None:
    """The body raised ``Ignore``, or a ``Retry`` of its own making."""
    if attempt.retried or attempt.handed_on:
        if not isinstance(error, Ignore):
            if cause := getattr(error, "exc", None):
                ending = endings.failed(cause)
                attempt.row["error"] = vars(settle.describe(attempt, ending))
            settle.retried(attempt)
        else:
            attempt.close("replaced" if attempt.keeps_id else "handed")
        return
    try:
        meta = results.meta_of(attempt.backend, attempt.id)
    except Exception as unread:
        # What the task stored is unknown, so it must stay as it is.
        ending = endings.failed(unread, causes.format_traceback(unread))
        settle.settle(attempt, replace(ending, store_own=False))
        return
    state, result = meta["status"], meta["result"]
    if state == states.SUCCESS:
        _stored_success(attempt, result)
    elif state == states.FAILURE:
        ending = endings.failed(result, meta.get("traceback"))
        settle.settle(attempt, replace(ending, store_own=False))
    elif state == states.REVOKED:
        settle.settle(attempt, replace(endings.revoked(str(result)), store_own=False))
    else:
        reason = message_of(error) or f"{attempt.name} raised {type(error).__name__}"
        settle.settle(attempt, replace(endings.stopped(reason, error), store_own=False))


def _stored_success(attempt: Attempt, value: Any) -> None:
    attempt.returned = [value]
    if leaves := attempt.following().leaves:
        settle.cut(attempt, leaves)
    if attempt.chord_slot and not attempt.storing:
        with attempt.during(Phase.ONWARD):
            attempt.backend.on_chord_part_return(attempt.live_request, states.SUCCESS, value)
    settle.succeed(attempt)
