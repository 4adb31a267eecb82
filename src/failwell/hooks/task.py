"""The mixin that every task of an installed app gets."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.app.task import Context
from celery.canvas import Signature, group
from celery.exceptions import Ignore, ImproperlyConfigured, Retry

from failwell.adapters import compat, successor
from failwell.adapters.mixing import mixed
from failwell.context import AppContext
from failwell.core import canvas, marks, outline
from failwell.engine import eager, saving, stops
from failwell.engine.containment import Contained
from failwell.engine.step import deferring, executor, retrying
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase
from failwell.hooks import backend, request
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
    task.__class__ = mixed.__wrapped__(type(task), TaskHooks)
    type(task).failwell_context = context
    if compat.overrides(task.failwell_base, "before_start"):
        type(task).before_start = _before_start
    if tracer := vars(task).pop("__trace__", None):
        task.__trace__ = tracer
    if not getattr(task, "resumable", True):
        context.add_unsaved_tasks({task.name})


def _before_start(self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return self.failwell_base.before_start(self, *args, **kwargs)
    except BaseException as error:
        attempt = self._failwell_attempt()
        if attempt is None:
            eager.raised(self, error)
        attempt.body.begin(self.request)
        executor.raise_instead(attempt, error)
        raise


class TaskHooks:
    failwell_context: AppContext
    failwell_base: Any
    _failwell_own_call = False
    request: Context
    Request: Any
    run: Callable[..., Any]
    name: str
    app: Celery

    @property
    def __trace__(self) -> Tracer | None:
        return vars(self).get("_failwell_trace")

    @__trace__.setter
    def __trace__(self, tracer: Tracer | None) -> None:
        """Workers set this to the function that runs the task and stores its result."""
        self._failwell_own_call = compat.overrides(self.failwell_base, "__call__")
        vars(self)["_failwell_trace"] = tracer and around(self, tracer)

    @classmethod
    def bind(cls, app: Celery) -> Any:
        """Binds the user's own class, whose other instances must find their app too."""
        return cls.failwell_base.bind(app)

    def signature(self, *args: Any, **options: Any) -> Any:
        made = super().signature(*args, **options)  # type: ignore[misc]
        if self.name in self.failwell_context.unsaved_tasks:
            made["options"] = {**made["options"], outline.UNSAVED: True}
        return made

    def start_strategy(self, *args: Any, **kwargs: Any) -> Any:
        self.Request = mixed(compat.symbol_by_name(self.Request), request.RequestHooks)
        return super().start_strategy(*args, **kwargs)  # type: ignore[misc]

    def _failwell_attempt(self) -> Attempt | None:
        """The attempt, if a worker is running this task just now."""
        live_request = self.request
        return backend.attempt_of(live_request.id, live_request)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        live_request = self.request
        attempt = backend.attempt_of(live_request.id, live_request)
        if attempt is None or attempt.outbox.phase is not Phase.BEFORE:
            if eager.is_starting(self):
                own_call = compat.overrides(self.failwell_base, "__call__")
                return eager.run(self, call if own_call else self.run, args, kwargs)
            return _call_directly(self, call, args, kwargs)
        # As Celery would have chosen without our __call__.
        body = call if self._failwell_own_call else self.run
        attempt.body.begin(live_request)
        return executor.run_body(attempt, partial(body, *args, **kwargs))

    def retry(self, *args: Any, **options: Any) -> Any:
        named = dict(zip(("args", "kwargs", "exc", "throw"), args, strict=False)) | options
        error = named.get("exc")
        if isinstance(error, BaseException):
            if stop := stops.as_stop(self.failwell_context, self, error):
                raise stop
        if (attempt := _about_to_hand_on(self)) is None:
            return super().retry(*args, **options)  # type: ignore[misc]
        outbox, cause = attempt.outbox, error if isinstance(error, BaseException) else None
        phase = Phase.RETRY if named.get("throw", True) else Phase.HANDING_ON
        try:
            with outbox.in_join(""), outbox.during(phase), attempt.body.retrying(cause):
                return super().retry(*args, **options)  # type: ignore[misc]
        except Retry as retry:
            if outbox.retried:
                attempt.body.must_end_with(retry)
                attempt.body.raised(error)
            raise

    def replace(self, sig: Signature) -> Any:
        if (attempt := _about_to_hand_on(self)) is None:
            return super().replace(sig)  # type: ignore[misc]
        if undos := attempt.delivery.request.get(marks.UNDO):
            sig = marks.undone_by(marks.copy_of(sig), undos)
        if scopes := attempt.delivery.scopes:
            last = sig.tasks[-1] if isinstance(sig, compat.Chain) and sig.tasks else sig
            if isinstance(last, group):
                sig |= self.app.tasks["celery.accumulate"].s(index=0)
            sig = marks.within(sig, scopes)
        try:
            with attempt.outbox.during(Phase.HANDING_ON):
                return super().replace(sig)  # type: ignore[misc]
        except Ignore as ignore:
            walk = canvas.Walk()
            with Contained("read the replacement of", attempt.name, attempt.id):
                walk.visit(sig, [])
            attempt.body.must_end_with(ignore, replaced=attempt.id in walk.ids)
            raise

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        plain, attempt = super().apply_async, Attempt.current()  # type: ignore[misc]
        if attempt and options.get("retries") and attempt.id == str(options.get("task_id")):
            retrying.store_first(attempt)
        try:
            if attempt and attempt.outbox.phase is Phase.ONWARD and not more:
                return successor.send(self, plain, args, kwargs, options)
            return plain(args, kwargs, *more, **options)
        except TypeError:
            onward = attempt and (attempt.outbox.phase is Phase.ONWARD or attempt.outbox.joining)
            if not onward or _fits(self, args, kwargs):
                raise
        except Exception as error:
            if attempt and attempt.outbox.is_retry(options.get("task_id")):
                with Contained("defer the retry of", attempt.name, attempt.id):
                    if deferring.keep_retry(attempt, error, [args, kwargs, options]):
                        return self.app.AsyncResult(attempt.id)
            elif attempt and options.get("retries"):  # throw=False
                with Contained("defer the retry of", attempt.name, attempt.id):
                    if deferring.keep_call(
                        attempt, error, self.signature(args, kwargs, options), ()
                    ):
                        return self.app.AsyncResult(attempt.id)
            raise
        # Sent all the same, so that it fails as itself and the step before is not blamed.
        options.setdefault("ignore_result", getattr(self, "ignore_result", False))
        return self.app.send_task(self.name, args, kwargs, task_type=self, **options)

    def apply(self, *args: Any, **options: Any) -> Any:
        return eager.apply_task(self, super().apply, args, options)  # type: ignore[misc]

    def on_failure(self, exc: BaseException, *args: Any, **kwargs: Any) -> Any:
        attempt = self._failwell_attempt()
        original = attempt.body.error if attempt else None
        return super().on_failure(original or exc, *args, **kwargs)  # type: ignore[misc]


def _fits(task: Task, args: Any, kwargs: Any) -> bool:
    try:
        if check := compat.argument_check(task):
            check(*(args or ()), **(kwargs or {}))
    except TypeError:
        return False
    return True


def _about_to_hand_on(task: TaskHooks) -> Attempt | None:
    """Before a retry or a replacement: at most one, and none from a step that was given up.

    ``None`` if it starts a new run, as it does from ``on_failure``.
    """
    attempt = task._failwell_attempt()
    if attempt is None or (attempt.over and attempt.record.state != "late"):
        return None
    executor.insist(attempt)
    if attempt.tally.checkpoints:
        with Contained("save the checkpoints of", attempt.name, attempt.id):
            attempt.tally.checkpoints.flush()  # The retry may start before this attempt has ended.
    return attempt


def _call_directly(task: Task, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except BaseException as error:
        context = task.failwell_context
        stop = stops.as_stop(context, task, error)
        if stop is None:
            raise
        if isinstance(compat.calling_task(), TaskHooks):
            raise stop from stop.__cause__
        redactor = saving.redactor_for(context, task, {"args": args, "kwargs": kwargs})
        stops.log_stop(stop, task, "called directly", redactor)
        raise stops.ending_of(stop).error from error
