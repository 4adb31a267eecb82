"""Stops, ``allow_failure`` and ``on_end`` for ``.apply()`` and eager mode, with no journal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from celery import Celery, Task, states
from celery.canvas import Signature
from celery.result import EagerResult
from celery.utils import uuid

from failwell.context import logger
from failwell.core import causes, marks, outcome
from failwell.core.outcome import Ending
from failwell.core.report.run import Step
from failwell.core.report.verdict import summarise
from failwell.core.states import worst
from failwell.engine import saving, stops
from failwell.engine.stops import Halt
from failwell.errors import QUIET


@dataclass
class _Run:
    steps: list[Step] = field(default_factory=list)
    handlers: dict[str, Any] = field(default_factory=dict)
    tripped: set[str] = field(default_factory=set)


@dataclass
class _Call:
    task: Task
    scopes: list[marks.Scope]
    run: _Run
    error: BaseException | None = None
    #: Where its step is in the run, once it has started.
    index: int | None = None

    def start(self) -> None:
        self.index = len(self.run.steps)
        self.run.steps.append(Step(str(self.task.request.id), self.task.name, "succeeded"))

    def note(self, **changes: Any) -> None:
        if self.index is not None:
            self.run.steps[self.index] = replace(self.run.steps[self.index], **changes)


_run: ContextVar[_Run | None] = ContextVar("failwell_eager_run", default=None)
_call: ContextVar[_Call | None] = ContextVar("failwell_eager_call", default=None)


@contextmanager
def _running(app: Celery) -> Iterator[_Run]:
    """The outermost ``apply`` is the run."""
    if (run := _run.get()) is not None:
        yield run
        return
    reset = _run.set(run := _Run())
    try:
        yield run
    finally:
        _run.reset(reset)
        _send_handlers(app, run)


def _send_handlers(app: Celery, run: _Run) -> None:
    state = worst(step.outcome for step in run.steps)
    step = next((one for one in run.steps if one.outcome == state != "succeeded"), None)
    for signature, when in run.handlers.values():
        if marks.is_due(when, state):
            app.signature(signature).apply((summarise(run.steps[0].id, state, run.steps, step),))


def apply_canvas(signature: Signature, apply: Callable[[], Any]) -> Any:
    with _running(signature.app) as run:
        outermost = not run.steps and not run.handlers
        try:
            return apply()
        except QUIET as stopped:
            if not outermost:
                raise
            # A stop is no error, so it waits in the result as it would on a worker.
            return EagerResult(uuid(), stopped, states.REVOKED)


def apply_task(task: Task, apply: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    outer = _call.get()
    retrying = outer is not None and outer.task is task and options.get("retries")
    with _running(task.app) as run:
        for name, signature, when in options.get(marks.ON_END) or ():
            run.handlers[name] = (signature, when)
        call = _Call(task, outer.scopes if outer and retrying else marks.scopes(options), run)
        reset = _call.set(call)
        try:
            result = apply(*args, **options)
        finally:
            _call.reset(reset)
    if isinstance(call.error, QUIET):
        return EagerResult(result.id, call.error, states.REVOKED, name=task.name)
    if call.error is not None and result.state == states.FAILURE:
        return EagerResult(result.id, call.error, states.FAILURE, result.traceback, task.name)
    return result


def original_error() -> BaseException | None:
    call = _call.get()
    return call.error if call else None


def is_starting(task: Task) -> bool:
    call = _call.get()
    return bool(
        call and call.task.name == task.name and call.index is None and task.request.is_eager
    )


def run(task: Task, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    call = _call.get()
    assert call is not None
    call.start()
    call.run.tripped.difference_update(scope.id for scope in call.scopes if scope.first)
    if scope := marks.scope_to_skip(call.scopes, call.run.tripped):
        call.note(state="skipped")
        return scope.default
    # What the body applies is a run of its own.
    reset = _run.set(None)
    try:
        return body(*args, **kwargs)
    except BaseException as error:
        if stops.may_be_callers(error):
            raise
        ending = _note(call, task, error)
        if not (call.scopes and ending.may_be_allowed):
            _end(task, ending)
        if ending.calls_errbacks:
            logger.error(
                "Task %s[%s] failed, as allowed", task.name, task.request.id, exc_info=error
            )
        call.note(allowed=True)
        call.error = None
        call.run.tripped.add(call.scopes[0].id)
        return call.scopes[0].default
    finally:
        _run.reset(reset)


def _note(call: _Call, task: Task, error: BaseException) -> Ending:
    context, request = task.failwell_context, task.request
    redactor = saving.redactor_for(context, task, vars(request))
    if stop := stops.as_stop(context, task, error):
        stops.log_stop(stop, task, request.id, redactor)
    ending = stops.ending_of(stop) if stop else outcome.failed(stops.as_failure(error) or error)
    call.error = ending.error
    described = causes.describe(error, type(task).__module__, redactor)
    call.note(state=ending.step_state, error=described)
    return ending


def raised(task: Task, error: BaseException) -> NoReturn:
    call = _call.get()
    if call is None or stops.may_be_callers(error):
        raise error
    _end(task, _note(call, task, error))


def _end(task: Task, ending: Ending) -> NoReturn:
    request, state, error = task.request, ending.celery_state, ending.error
    if state == states.FAILURE:
        raise error
    if task.store_eager_result and not request.ignore_result:
        task.backend.store_result(request.id, error, state, request=request)
    task.after_return(state, error, request.id, request.args, request.kwargs, None)
    raise Halt from None
