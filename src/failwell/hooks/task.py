"""The mixin that every task of an installed app gets."""

from collections.abc import Callable
from typing import Any

from celery.canvas import group
from celery.exceptions import Ignore, ImproperlyConfigured, Retry

from failwell.adapters import compat
from failwell.context import AppContext, logger
from failwell.core import canvas, marks, outline
from failwell.engine import saving
from failwell.engine.containment import Contained
from failwell.engine.step import chords, deferring, retrying, running
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.running import Halt
from failwell.engine.step.step_sender import Phase
from failwell.errors import Stopped
from failwell.hooks import backend, eager, request
from failwell.hooks.mixing import mixed
from failwell.hooks.tracer import Tracer, around
from failwell.settings import exception_classes


def adopt(context: AppContext, task: Any) -> None:
    """Leaves alone a task with its own ``Strategy``, which a worker runs in its own way."""
    if isinstance(task, TaskHooks | type) or not compat.has_default_strategy(task):
        return
    try:
        if not isinstance(getattr(task, "stop_on", None), str | list | tuple):
            exception_classes(getattr(task, "stop_on", ()))
    except ValueError as expected:
        raise ImproperlyConfigured(f"stop_on of {task.name} must be {expected}.") from None
    # A class for each task, since Celery and its add-ons set attributes on a task's class.
    task.__class__ = mixed.__wrapped__(TaskHooks, type(task))
    type(task).failwell_context = context
    if compat.overrides(task.failwell_base, "before_start"):
        type(task).before_start = _before_start
    if tracer := vars(task).pop("__trace__", None):
        task.__trace__ = tracer
    if not getattr(task, "resumable", True):
        context.unsaved_tasks.add(task.name)


def _before_start(self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return self.failwell_base.before_start(self, *args, **kwargs)
    except BaseException as error:
        attempt = self._failwell_attempt()
        if attempt is None:
            eager.raised(self, error)
        raise _instead_of(attempt, error) or error  # noqa: B904


class TaskHooks:
    failwell_context: AppContext
    failwell_base: Any
    _failwell_own_call = False
    request: Any
    Request: Any
    run: Callable[..., Any]
    name: str
    app: Any

    @property
    def __trace__(self) -> Tracer | None:
        return vars(self).get("_failwell_trace")

    @__trace__.setter
    def __trace__(self, tracer: Tracer | None) -> None:
        """Workers set this to the function that runs the task and stores its result."""
        self._failwell_own_call = compat.overrides(self.failwell_base, "__call__")
        vars(self)["_failwell_trace"] = tracer and around(self, tracer)

    @classmethod
    def bind(cls, app: Any) -> Any:
        """Binds the user's own class, whose other instances must find their app too."""
        return cls.failwell_base.bind(app)

    def signature(self, *args: Any, **options: Any) -> Any:
        made = super().signature(*args, **options)  # type: ignore[misc]
        if self.name in self.failwell_context.unsaved_tasks:
            made["options"] = {**made["options"], outline.UNSAVED: True}
        return made

    def start_strategy(self, *args: Any, **kwargs: Any) -> Any:
        self.Request = mixed(request.RequestHooks, compat.symbol_by_name(self.Request))
        return super().start_strategy(*args, **kwargs)  # type: ignore[misc]

    def _failwell_attempt(self) -> Attempt | None:
        """The attempt, if a worker is running this task just now."""
        live_request = self.request
        return backend.attempt_of(live_request.id, live_request)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        live_request = self.request
        attempt = backend.attempt_of(live_request.id, live_request)
        if attempt is None or attempt.phase is not Phase.BEFORE:
            if eager.is_starting(self):
                own_call = compat.overrides(self.failwell_base, "__call__")
                return eager.run(self, call if own_call else self.run, args, kwargs)
            return _call_directly(self, call, args, kwargs)
        # As Celery would have chosen without our __call__.
        body = call if self._failwell_own_call else self.run
        attempt.live_request, attempt.phase = live_request, Phase.BODY
        try:
            if self.name == canvas.UNLOCK:
                with chords.join_of(attempt.context, args[0], args[1], kwargs.get("result")):
                    value = body(*args, **kwargs)
            else:
                value = body(*args, **kwargs)
        except BaseException as error:
            if other := _instead_of(attempt, error):
                raise other from other.__cause__
            raise
        _check_swallowed(attempt)
        running.returned(attempt, value)
        return value

    def retry(self, *args: Any, **options: Any) -> Any:
        named = dict(zip(("args", "kwargs", "exc", "throw"), args, strict=False)) | options
        error = named.get("exc")
        if isinstance(error, BaseException):
            if stop := running.as_stop(self.failwell_context, self, error):
                raise stop
        attempt, throw = self._failwell_attempt(), named.get("throw", True)
        if attempt is None or attempt.ended_here:
            return super().retry(*args, **options)  # type: ignore[misc]
        _check_still_ours(attempt)
        phase = Phase.RETRY if throw else Phase.HANDING_ON
        joining, attempt.joining = attempt.joining, ""
        attempt.retry_cause = [error if isinstance(error, BaseException) else None]
        try:
            with attempt.during(phase):
                return super().retry(*args, **options)  # type: ignore[misc]
        except Retry as retry:
            if attempt.retried:
                attempt.replacement = retry
                attempt.raised = error
            raise
        finally:
            attempt.joining, attempt.retry_cause = joining, []

    def replace(self, sig: Any) -> Any:
        attempt = self._failwell_attempt()
        if attempt is None or attempt.ended_here:
            return super().replace(sig)  # type: ignore[misc]
        _check_still_ours(attempt)
        if attempt.scopes:
            last = sig.tasks[-1] if isinstance(sig, compat.Chain) and sig.tasks else sig
            if isinstance(last, group):
                sig |= self.app.tasks["celery.accumulate"].s(index=0)
            sig = marks.within(sig, attempt.scopes)
        try:
            with attempt.during(Phase.HANDING_ON):
                return super().replace(sig)  # type: ignore[misc]
        except Ignore as ignore:
            walk = canvas.Walk()
            with Contained("read the replacement of", attempt.name, attempt.id):
                walk.visit(sig, [], None)
            attempt.replacement, attempt.keeps_id = ignore, attempt.id in walk.ids
            raise

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if options.get("retries") and (own := Attempt.current()):
            if own.id == str(options.get("task_id")):
                retrying.store_first(own)
        try:
            return super().apply_async(args, kwargs, *more, **options)  # type: ignore[misc]
        except TypeError:
            attempt = Attempt.current()
            onward = attempt and (attempt.phase is Phase.ONWARD or attempt.joining)
            if not onward or _fits(self, args, kwargs):
                raise
        except Exception as error:
            attempt = Attempt.current()
            if attempt and attempt.is_retry(options.get("task_id")):
                with Contained("put off the retry of", attempt.name, attempt.id):
                    if deferring.keep_retry(attempt, error, [args, kwargs, options]):
                        return self.app.AsyncResult(attempt.id)
            raise
        # Sent all the same, so that it fails as itself and the step before is not blamed.
        options.setdefault("ignore_result", getattr(self, "ignore_result", False))
        return self.app.send_task(self.name, args, kwargs, task_type=self, **options)

    def apply(self, *args: Any, **options: Any) -> Any:
        return eager.apply_task(self, super().apply, args, options)  # type: ignore[misc]

    def on_failure(self, exc: BaseException, *args: Any, **kwargs: Any) -> Any:
        attempt = self._failwell_attempt()
        original = attempt.raised if attempt else None
        return super().on_failure(original or exc, *args, **kwargs)  # type: ignore[misc]


def _fits(task: Any, args: Any, kwargs: Any) -> bool:
    try:
        if check := compat.argument_check(task):
            check(*(args or ()), **(kwargs or {}))
    except TypeError:
        return False
    return True


def _check_still_ours(attempt: Attempt) -> None:
    """Before the body sends its heir: at most one, and none from a step that was given up."""
    _check_swallowed(attempt)
    running.insist(attempt)
    if attempt.tally.checkpoints:
        with Contained("save the checkpoints of", attempt.name, attempt.id):
            attempt.tally.checkpoints.flush()  # The retry may start before this attempt has ended.


def _check_swallowed(attempt: Attempt) -> None:
    """The body may have caught what was meant to end it."""
    if compat.pool_told_us_to_exit():
        raise SystemExit(1)
    if attempt.replacement:
        raise attempt.replacement


def _instead_of(attempt: Attempt, error: BaseException) -> BaseException | None:
    """What Celery must see in place of what the body raised, if anything."""
    if isinstance(error, Halt) or (running.is_celerys(error) and not isinstance(error, Exception)):
        return None
    if attempt.replacement and error is not attempt.replacement:
        names = (attempt.name, attempt.id, type(error).__name__)
        logger.warning("Task %s[%s] raised %s after it had retried or replaced itself.", *names)
    _check_swallowed(attempt)
    attempt.live_request = attempt.task.request
    if stop := running.as_stop(attempt.context, attempt.task, error):
        return running.stopped(attempt, stop)
    failure = running.as_failure(error)
    attempt.raised = failure or error
    return failure


def _call_directly(task: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except BaseException as error:
        context = task.failwell_context
        stop = running.as_stop(context, task, error)
        if stop is None:
            raise
        if isinstance(compat.calling_task(), TaskHooks):
            raise stop from stop.__cause__
        redactor = saving.redactor_for(context, task, {"args": args, "kwargs": kwargs})
        running.log_stop(stop, task, "called directly", redactor)
        raise Stopped(stop.reason) from error
