"""Around the function with which a pool runs a task."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Task

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core import marks, outline
from failwell.core import ticket as tickets
from failwell.core.message import Content
from failwell.core.ticket import HEADER, Ticket
from failwell.engine.containment import Contained
from failwell.engine.step import executor
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.delivery import Delivery
from failwell.engine.stops import Halt, Refused
from failwell.hooks import backend

Tracer = Callable[..., Any]
#: A packed ticket, the owner, the content, and the queue if others may have a copy.
Handed = tuple[str, str, Content | None, str]
#: For a redo of a loop's failed items: the step's result stands, and what follows it has run.
_NOTHING_FOLLOWS = dict.fromkeys(("chain", "callbacks", "chord", "errbacks"))


def around(task: Task, tracer: Tracer) -> Tracer:
    def trace(uuid: str, args: Any, kwargs: Any, fields: Any = None) -> Any:
        attempt = traced = None
        with Contained("record the start of", task.name, uuid):
            if attempt := _attempt_of(task.failwell_context, fields):
                backend.adopt(task.failwell_context, task.backend)
        if attempt is None:
            return tracer(uuid, args, kwargs, fields)

        started = False

        def run() -> Any:
            nonlocal traced, started
            started = True
            traced = tracer(uuid, args, kwargs, fields)
            return traced.info

        halt = executor.execute(attempt, run)
        if traced and traced.info:
            compat.drop_our_frames(traced.retval)
        return traced if halt is None else _halted(halt, started)

    return trace


def new_attempt(
    context: AppContext, handed: Handed, fields: dict[str, Any], pid: int | None
) -> Attempt:
    """From what ``RequestHooks`` has put in a request, for the process that runs it."""
    packed, owner, content, queue = handed
    ticket, request = Ticket.unpack(packed), dict(fields)
    for name in ("chain", "callbacks"):
        # The task may edit these in place; the attempt keeps them as they came.
        if isinstance(fields.get(name), list):
            request[name] = list(fields[name])
    if tickets.REDO in ticket.flags:
        request |= _NOTHING_FOLLOWS
    owner = f"{owner}.{pid}" if pid and context.worker.handshake else owner
    return Attempt(Delivery(context, ticket, request, content, queue), owner)


def _attempt_of(context: AppContext, fields: dict[str, Any] | None) -> Attempt | None:
    """Takes what the main process sent along out of the request, which the task will see."""
    attempt = fields.pop(HEADER, None) if fields else None
    if fields and isinstance(attempt, tuple):
        attempt = new_attempt(context, attempt, fields, os.getpid())
    if fields is None or not isinstance(attempt, Attempt):
        return None
    fields.pop(marks.ALLOW, None)
    fields.pop(marks.ON_END, None)
    fields.pop(marks.UNDO, None)
    fields.pop(marks.NOTES, None)
    fields.pop(outline.HEADER, None)
    if attempt.record.redo:
        fields.update(_NOTHING_FOLLOWS, ignore_result=True)
    return attempt


def _halted(halt: Halt, started: bool) -> Any:
    """What the tracer returns after ``Ignore``."""
    return compat.trace_ok_t(_info_of(halt.args[0], started), halt, 0.0, None)


@cache
def _info_of(event: Any, started: bool = True) -> ExceptionInfo:
    """Nobody reads a halt's traceback, so one serves for all."""
    try:
        raise (Halt if started else Refused)(event) from None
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
