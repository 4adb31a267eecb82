"""Around the function with which a pool runs a task: the claim before it, the close after it."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.exceptions import Reject

from failwell.adapters import compat
from failwell.context import AppContext, logger
from failwell.core import causes, marks
from failwell.core import outcome as endings
from failwell.core import ticket as tickets
from failwell.core.ticket import HEADER, Ticket
from failwell.engine.containment import Contained
from failwell.engine.sending import current
from failwell.engine.step import arrival, running, settle
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.running import Halt
from failwell.engine.step.step_sender import Phase
from failwell.errors import Stop
from failwell.hooks import backend
from failwell.maintenance import rescuer

Tracer = Callable[..., Any]


def around(task: Any, tracer: Tracer) -> Tracer:
    def trace(uuid: str, args: Any, kwargs: Any, fields: Any = None) -> Any:
        attempt = None
        with Contained("record the start of", task.name, uuid):
            if arrived := _attempt_of(task.failwell_context, fields):
                backend.adopt(task.failwell_context, task.backend)
                attempt, granted = _claim(arrived)
        if attempt is None:
            return tracer(uuid, args, kwargs, fields)
        if tickets.REDO in attempt.ticket.flags:
            # The step's result stands, and what follows it has long since run.
            nothing = dict.fromkeys(("chain", "callbacks", "chord", "errbacks"))
            fields.update(nothing, ignore_result=True)
            attempt.request = attempt.request | nothing
        reset = current.set(attempt)
        try:
            if halt := _start(attempt, granted):
                return _halted(halt)
            outcome = tracer(uuid, args, kwargs, fields)
            _conclude(attempt, outcome.info)
            if outcome.info:
                _drop_frames(outcome.info.retval, attempt.raised)
            return outcome
        except (Stop, SystemExit, Exception) as error:
            return _escaped(attempt, error)
        finally:
            current.reset(reset)
            attempt.tally.wind_up()

    return trace


def _attempt_of(context: AppContext, fields: dict[str, Any] | None) -> Attempt | None:
    """Takes what the main process sent along out of the request, which the task will see."""
    delivery = fields.pop(HEADER, None) if fields else None
    if fields is None or delivery is None:
        return None
    if isinstance(delivery, tuple):
        ticket, owner, content, queue = delivery
        owner = f"{owner}.{os.getpid()}" if context.handshake else owner
        delivery = Attempt(context, dict(fields), Ticket.unpack(ticket), owner, content, queue)
    if not isinstance(delivery, Attempt):
        return None
    fields.pop(marks.ALLOW, None)
    fields.pop(marks.ON_END, None)
    for name in ("chain", "callbacks"):
        # The task may edit these in place; the attempt keeps them as they came.
        if isinstance(fields.get(name), list):
            delivery.request[name] = list(fields[name])
    return delivery


def _claim(attempt: Attempt) -> tuple[Attempt, bool]:
    """The attempt to run under, and whether it may run."""
    context, owner = attempt.context, attempt.owner
    granted = running.claim(attempt)
    if not granted and (queue := attempt.row.get("queue")):
        if ticket := arrival.ticket_of_copy(context, attempt.ticket, queue, attempt.redelivered):
            attempt = Attempt(context, attempt.request, ticket, owner, attempt.content, queue)
            granted = running.claim(attempt)
        granted = granted or attempt.claim_as_redelivery()
    if not granted and context.handshake:
        rescuer.end_if_put_back(attempt)
    if context.handshake and not attempt.acks_late:
        context.handshake.give(owner)
    return attempt, granted


def _start(attempt: Attempt, granted: bool) -> Halt | None:
    with Contained("check the start of", attempt.name, attempt.id):
        return running.start(attempt, granted)
    return Halt() if attempt.over or attempt.cancelled else None


def _conclude(attempt: Attempt, info: Any) -> None:
    """Sees to the endings that never reach the result backend."""
    if attempt.over:
        return
    attempt.phase = Phase.AFTER
    if info is None:
        settle.succeed(attempt)
    elif info.state == states.REJECTED:
        running.rejected(attempt, info.retval)
    elif info.state in (states.IGNORED, states.RETRY):
        running.ignored(attempt, info.retval)
    else:
        running.failed(attempt, info.retval, None)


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


def _escaped(attempt: Attempt, error: BaseException) -> Any:
    """Something raised outside the body: in one of the task's hooks, or in Celery itself."""
    if isinstance(error, MemoryError) or (
        isinstance(error, SystemExit) and not running.is_own_exit(error)
    ):
        raise error
    if isinstance(error, Reject):
        if not attempt.over:
            running.rejected(attempt, error)
        raise error
    trace = causes.format_traceback(error)
    logger.error("Task %s[%s] raised outside its body", attempt.name, attempt.id, exc_info=error)
    settle.settle(attempt, endings.failed(running.as_failure(error) or error, trace))
    return _halted(Halt("succeeded" if attempt.row.get("state") == "succeeded" else "failed"))


def _halted(halt: Halt) -> Any:
    """What the tracer returns after ``Ignore``."""
    return compat.trace_ok_t(_info_of(halt.args[0]), halt, 0.0, None)


@cache
def _info_of(event: Any) -> Any:
    """Nobody reads a halt's traceback, so one serves for all."""
    try:
        raise Halt(event) from None
    except Halt as halt:
        halt.__context__ = None
        return ExceptionInfo(internal=True)


def sparing_halts(make: Callable[..., Any]) -> Callable[..., Any]:
    def exception_info(*args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        if type(error) is Halt and not args and "exc_info" not in kwargs:
            return _info_of(error.args[0])
        return make(*args, **kwargs)

    return exception_info
