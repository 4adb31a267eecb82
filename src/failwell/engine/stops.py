"""What an exception that leaves a task's code means: a stop, a failure, or Celery's own doing."""

from typing import Literal

from celery import Task
from celery.exceptions import Ignore, WorkerShutdown, WorkerTerminate

from failwell.adapters import pools
from failwell.adapters.compat import STEERING
from failwell.context import AppContext, logger
from failwell.core import causes, outcome
from failwell.core.exceptions import message_of
from failwell.core.redaction.redact import Redactor, one_line, shorten
from failwell.errors import Stop, TaskExited


class Halt(Ignore):
    """Tells Celery that failwell has ended the step. The argument is the event for monitors."""

    def __init__(self, event: Literal["revoked", "failed", "succeeded", ""] = "") -> None:
        super().__init__(event)


class Refused(Halt):
    """The same, for a step whose task never started."""


class _Declared(Stop):
    """Stands for an exception that ``stop_on`` names."""


def is_celerys(error: BaseException) -> bool:
    """Whether it is how Celery steers or ends a task, which nothing may take for its own."""
    return isinstance(error, STEERING) or pools.is_theirs(error)


def may_be_callers(error: BaseException) -> bool:
    """With no worker, whoever called the task may have thrown this into it."""
    green = type(error).__module__.startswith(("gevent", "greenlet", "eventlet"))
    interrupts = isinstance(error, KeyboardInterrupt | WorkerShutdown | WorkerTerminate)
    return is_celerys(error) or interrupts or (green and not isinstance(error, Exception))


def as_stop(context: AppContext, task: Task | None, error: BaseException) -> Stop | None:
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


def ending_of(stop: Stop) -> outcome.Ending:
    """The same on a worker, in eager mode and in a direct call."""
    return outcome.stopped(stop.reason, origin(stop))


def as_failure(error: BaseException) -> TaskExited | None:
    """An ordinary failure for what would otherwise take the pool process down."""
    if isinstance(error, Exception) or is_celerys(error):
        return None
    exited = TaskExited(error.code if isinstance(error, SystemExit) else repr(error))
    exited.__cause__ = error
    return exited


def log_stop(
    stop: Stop, task: Task | None, step_id: object, redactor: Redactor, what: str = "stopped"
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
