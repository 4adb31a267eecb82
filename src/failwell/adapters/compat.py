"""Celery's private names, and what differs between its versions. Only adapters use them."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timezone, tzinfo
from typing import Any

import celery
from billiard import common as billiard_common
from celery import _state, canvas
from celery.app import trace
from celery.app.task import Context
from celery.app.trace import trace_ok_t
from celery.backends.base import Backend
from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate, TimeLimitExceeded
from celery.local import Proxy
from celery.utils.objects import Bunch, mro_lookup
from kombu.utils.imports import symbol_by_name

__all__ = ["symbol_by_name", "trace_ok_t"]

Chain, Chord = canvas._chain, canvas._chord

#: How Celery steers or ends a task, which can strike anywhere.
STEERING = (TaskPredicate, SoftTimeLimitExceeded, TimeLimitExceeded)

#: From 5.7 on, a hard time limit runs the task's ``on_failure`` and ``after_return``.
TIME_LIMIT_RUNS_HOOKS = tuple(celery.VERSION[:2]) >= (5, 7)
#: From 5.7 on, a script counts the members of a chord on Redis.
REDIS_COUNTS_BY_SCRIPT = tuple(celery.VERSION[:2]) >= (5, 7)
#: Before 5.6.3, a worker that hears a revoke may store nothing until the message comes.
STORES_REVOKES = tuple(celery.VERSION[:3]) >= (5, 6, 3)
#: And it takes the next step off the request's own chain as it sends it.
POPS_CHAIN = tuple(celery.VERSION[:3]) < (5, 6, 3)
#: Early in 5.6 and before, a worker goes by the task's ``ignore_result``, whatever a call says.
IGNORES_BY_CALL = hasattr(trace, "get_actual_ignore_result")
#: In 5.3, a result's ``date_done`` is in UTC, and does not say so.
NAIVE_DATE_DONE = tuple(celery.VERSION[:2]) < (5, 4)
#: From 5.5 on, it is in the app's time zone.
_LOCAL_DATE_DONE = tuple(celery.VERSION[:2]) >= (5, 5)
#: A later Celery may store more with a result than we know of.
KNOWS_RESULT_FIELDS = tuple(celery.VERSION[:2]) <= (5, 7)
#: The one whose ``send_task`` the shortcut in ``successor.py`` is tested against.
KNOWS_SENDING = tuple(celery.VERSION[:2]) == (5, 7)

#: The loggers that print a traceback when a chord's header did not succeed.
CHORD_LOGGERS = (
    "celery.backends.base",
    "celery.backends.redis",
    "celery.app.builtins",
    "django_celery_results.backends.database",
)

#: The options of ``apply_async`` that Celery or kombu use up. Any other becomes a property.
NOT_PROPERTIES = frozenset().union(
    ("task_id", "root_id", "parent_id", "group_id", "group_index", "chord", "chain", "link"),
    ("link_error", "countdown", "eta", "expires", "retries", "time_limit", "soft_time_limit"),
    ("shadow", "origin", "ignore_result", "argsrepr", "kwargsrepr", "stamped_headers", "headers"),
    ("replaced_task_nesting", "queue", "exchange", "exchange_type", "routing_key", "serializer"),
    ("compression", "retry", "retry_policy", "mandatory", "immediate", "add_to_parent"),
)


def importable(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


# The app


def unproxied(app: celery.Celery) -> Any:
    """The app behind ``celery.current_app``."""
    return app._get_current_object() if isinstance(app, Proxy) else app


@contextmanager
def as_current(app: celery.Celery) -> Iterator[None]:
    """Celery binds the signatures inside a decoded canvas to the current app, whichever that is."""
    before, _state._tls.current_app = _state._tls.current_app, app
    try:
        yield
    finally:
        _state._tls.current_app = before


def registry(app: celery.Celery) -> Any:
    """The tasks so far. ``app.tasks`` would finalise the app, and read its settings."""
    return app._tasks


def on_new_backend(app: celery.Celery, adopt: Callable[[Any], Any]) -> None:
    """Backends are made per thread, on first use."""
    make = app._get_backend
    app._get_backend = lambda: adopt(make())
    if app._backend is not None:
        adopt(app._backend)


def wrap_sender(app: celery.Celery, wrap: Callable[[Any], Any]) -> None:
    amqp = app.amqp
    make = amqp._create_task_sender
    amqp._create_task_sender = lambda: wrap(make())
    vars(amqp).pop("send_task_message", None)


def on_conf_update(app: celery.Celery, callback: Callable[..., None]) -> None:
    app._conf.bind_to(callback)


def routed(
    app: celery.Celery,
    task: celery.Task | None,
    name: str,
    options: dict[str, Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """A call's options, with what its task and the app's routes add to them."""
    own = task._get_exec_options() if task is not None else {}
    given = {key: value for key, value in own.items() if value is not None} | options
    return app.amqp.router.route(given, name, args, kwargs, task)


def date_done_zone(app: celery.Celery) -> tzinfo:
    return app.timezone if _LOCAL_DATE_DONE else timezone.utc


def date_done(app: celery.Celery) -> datetime:
    """What Celery would store with a result just now."""
    now = datetime.now(date_done_zone(app))
    return now.replace(tzinfo=None) if NAIVE_DATE_DONE else now


def ignores_result(own: object, options: Mapping[str, Any]) -> bool:
    """``own`` is the task's setting, and ``options`` are those of a call or a request."""
    asked = options.get("ignore_result") if IGNORES_BY_CALL else None
    return bool(own if asked is None else asked)


def library_errors(producer: Any) -> AbstractContextManager[None]:
    """As around every publish of Celery's: a transport's own errors become kombu's."""
    return producer.connection._reraise_as_library_errors()  # type: ignore[no-any-return]


def publish_onward(
    app: celery.Celery, send: Callable[..., Any], *args: Any, **options: Any
) -> None:
    """Publishes a continuation with the patience that a worker has for one."""
    retry = getattr(app.amqp, "_retry_publish", None)
    retry(send, *args, **options) if retry else send(*args, **options)


# The worker


def calling_task() -> Any:
    return _state._task_stack.top


def with_own_chain(request: Context) -> Context:
    """A copy that will still say what follows its step. It shares the list of children."""
    kept = copy.copy(request)
    vars(kept).update(chain=list(request.chain), _children=request.children)
    return kept


def pool_told_us_to_exit() -> bool:
    """Whether this pool process got a terminate, a hard time limit or a shutdown."""
    return bool(billiard_common._should_have_exited[0])


def wrap_exception_info(wrap: Callable[[Any], Any]) -> None:
    """The tracer makes one twice for each ``Ignore``, which costs more than a whole task."""
    trace.ExceptionInfo = wrap(trace.ExceptionInfo)


def drop_our_frames(einfo: Any) -> None:
    """From the frames that a pool process sends its worker. The traceback's text keeps them.

    Each takes kilobytes. A process that is terminated while its message does not fit the pipe
    leaves the worker waiting for the rest, for ever.
    """
    kept = getattr(einfo, "tb", None)
    while kept and (following := kept.tb_next):
        if str(following.tb_frame.f_globals["__name__"]).startswith("failwell."):
            kept.tb_next = following.tb_next
        else:
            kept = following


def payload_of(request: Any) -> Any:
    return request._payload


def overrides(kind: type, name: str) -> bool:
    """Celery's test for whether a task class has a method of its own."""
    stop = {celery.Task, object}
    return bool(mro_lookup(kind, name, stop=stop, monkey_patched=["celery.app.task"]))


def has_default_strategy(task: object) -> bool:
    return isinstance(task, celery.Task) and task.Strategy == celery.Task.Strategy


def is_unknown_task_call(request: Any) -> bool:
    """The stand-in request with which a worker marks an unregistered task as failed."""
    return isinstance(request, Bunch) and "task" not in vars(request)


def argument_check(task: celery.Task) -> Callable[..., Any] | None:
    return getattr(task, "__header__", None)


def call_errbacks(
    backend: Backend, request: Context, error: BaseException, text: str | None
) -> None:
    """Celery's own way, whatever we have mixed into the backend."""
    plain_type(backend)._call_task_errbacks(backend, request, error, text)


def plain_type(backend: Backend) -> Any:
    """Its class without our mixins."""
    return getattr(backend, "failwell_base", type(backend))
