"""Celery's private names, and what differs between its versions. They appear nowhere else."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import celery
from billiard import common as billiard_common
from celery import _state, canvas
from celery.app import trace
from celery.app.trace import trace_ok_t
from celery.backends.base import Backend, DisabledBackend
from celery.local import Proxy
from celery.utils.objects import Bunch, mro_lookup
from dateutil import tz
from kombu.utils.encoding import bytes_to_str, ensure_bytes
from kombu.utils.imports import symbol_by_name

__all__ = ["symbol_by_name", "trace_ok_t"]

Chain, Chord = canvas._chain, canvas._chord

#: From 5.7 on, a hard time limit runs the task's ``on_failure`` and ``after_return``.
TIME_LIMIT_RUNS_HOOKS = tuple(celery.VERSION[:2]) >= (5, 7)
#: From 5.7 on, a script counts the members of a chord on Redis.
REDIS_COUNTS_BY_SCRIPT = tuple(celery.VERSION[:2]) >= (5, 7)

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


def unproxied(app: Any) -> Any:
    """The app behind ``celery.current_app``."""
    return app._get_current_object() if isinstance(app, Proxy) else app


@contextmanager
def as_current(app: Any) -> Iterator[None]:
    """Celery binds the signatures inside a decoded canvas to the current app, whichever that is."""
    before, _state._tls.current_app = _state._tls.current_app, app
    try:
        yield
    finally:
        _state._tls.current_app = before


def registry(app: Any) -> Any:
    """The tasks so far. ``app.tasks`` would finalise the app, and read its settings."""
    return app._tasks


def on_new_backend(app: Any, adopt: Callable[[Any], Any]) -> None:
    """Backends are made per thread, on first use."""
    make = app._get_backend
    app._get_backend = lambda: adopt(make())
    if app._backend is not None:
        adopt(app._backend)


def wrap_sender(app: Any, wrap: Callable[[Any], Any]) -> None:
    amqp = app.amqp
    make = amqp._create_task_sender
    amqp._create_task_sender = lambda: wrap(make())
    vars(amqp).pop("send_task_message", None)


def on_conf_update(app: Any, callback: Callable[..., None]) -> None:
    app._conf.bind_to(callback)


def routed(app: Any, task: Any, name: str, options: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """A call's options, with what its task and the app's routes add to them."""
    own = task._get_exec_options() if task is not None else {}
    given = {key: value for key, value in own.items() if value is not None} | options
    return app.amqp.router.route(given, name, args, kwargs, task)


def publish_onward(app: Any, send: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Publishes a continuation with the patience that a worker has for one."""
    retry = getattr(app.amqp, "_retry_publish", None)
    retry(send, *args, **options) if retry else send(*args, **options)


# The worker


def calling_task() -> Any:
    return _state._task_stack.top


def pool_told_us_to_exit() -> bool:
    """Whether this pool process got a terminate, a hard time limit or a shutdown."""
    return bool(billiard_common._should_have_exited[0])


def wrap_exception_info(wrap: Callable[[Any], Any]) -> None:
    """The tracer makes one twice for each ``Ignore``, which costs more than a whole task."""
    trace.ExceptionInfo = wrap(trace.ExceptionInfo)


def payload_of(request: Any) -> Any:
    return request._payload


def revoked_at(revoked: Any, task_id: str) -> float:
    """When a worker heard of a revoke, on the monotonic clock."""
    return float(revoked._data[task_id][0])


def overrides(kind: type, name: str) -> bool:
    """Celery's test for whether a task class has a method of its own."""
    stop = {celery.Task, object}
    return bool(mro_lookup(kind, name, stop=stop, monkey_patched=["celery.app.task"]))


def has_default_strategy(task: Any) -> bool:
    return isinstance(task, celery.Task) and task.Strategy == celery.Task.Strategy


def is_unknown_task_call(request: Any) -> bool:
    """The stand-in request with which a worker marks an unregistered task as failed."""
    return isinstance(request, Bunch) and "task" not in vars(request)


def argument_check(task: Any) -> Callable[..., Any] | None:
    return getattr(task, "__header__", None)


def call_errbacks(backend: Any, request: Any, error: BaseException, text: str | None) -> None:
    """Celery's own way, whatever we have mixed into the backend."""
    plain_type(backend)._call_task_errbacks(backend, request, error, text)


# Backends


def plain_type(backend: Any) -> Any:
    return getattr(backend, "failwell_base", type(backend))


def _is(backend: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(backend, getattr(sys.modules[module], name))


def is_redis(backend: Any) -> bool:
    return _is(backend, "celery.backends.redis", "RedisBackend")


def is_sqlalchemy(backend: Any) -> bool:
    return _is(backend, "celery.backends.database", "DatabaseBackend")


def is_django(backend: Any) -> bool:
    return _is(backend, "django_celery_results.backends.database", "DatabaseBackend")


def is_disabled(backend: Any) -> bool:
    return isinstance(backend, DisabledBackend)


def is_readable(backend: Any) -> bool:
    """Whether any process can read a stored result back."""
    return not is_disabled(backend) and not _is(backend, "celery.backends.rpc", "RPCBackend")


def counts_chords(backend: Any) -> bool:
    """Whether members report to a counter. If not, ``chord_unlock`` polls their results."""
    if getattr(backend, "implements_incr", False):
        return True
    return is_redis(backend) or (
        plain_type(backend).apply_chord is not Backend.apply_chord and not is_disabled(backend)
    )


def fresh_meta(backend: Any, task_id: str) -> dict[str, Any]:
    """A stored result, past every cache."""
    return dict(backend._get_task_meta_for(task_id))


def naive_zone(backend: Any) -> tzinfo | None:
    """The time zone of a ``date_done`` that a backend gives without one; ``None`` if unknown."""
    if is_django(backend):
        local: tzinfo = tz.tzlocal()  # Django sets the process's zone to its TIME_ZONE.
        return local
    if not is_sqlalchemy(backend):
        return timezone.utc
    if "failwell_zone" not in vars(backend):
        from sqlalchemy import text

        # Celery gives the app's time. PostgreSQL converts that to its own; the others cut it off.
        with backend.ResultSession() as session:
            converts = session.get_bind().dialect.name == "postgresql"
            name = session.scalar(text("SHOW TimeZone")) if converts else None
        backend.failwell_zone = _zone_named(name) if name else backend.app.timezone
    return backend.failwell_zone  # type: ignore[no-any-return]


def _zone_named(name: str) -> tzinfo | None:
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    return None


def is_stock_redis(backend: Any) -> bool:
    return bool(plain_type(backend).__module__ == "celery.backends.redis")


def redis_result(
    backend: Any, task_id: str, result: Any, state: str, text: Any, request: Any
) -> tuple[bytes, bytes, int]:
    """A task's key, what Celery would store there, and for how many seconds; 0 for ever."""
    if state == "SUCCESS" and request and backend.failwell_bare_meta:
        meta = _success_meta(backend, result, request)
    else:
        meta = backend._get_result_meta(result=result, state=state, traceback=text, request=request)
    meta["task_id"] = bytes_to_str(task_id)
    expires = backend.expires
    if state == "FAILURE":
        expires = getattr(backend, "failure_expires", expires)
    return backend.get_key_for_task(task_id), ensure_bytes(backend.encode(meta)), int(expires or 0)


def stores_bare_meta(app: Any) -> bool:
    """A later Celery may store more with a result than ``_success_meta`` knows of."""
    return tuple(celery.VERSION[:2]) <= (5, 7) and not app.conf.result_extended


def _success_meta(backend: Any, result: Any, request: Any) -> dict[str, Any]:
    """As ``_get_result_meta``, whose ways to the time and to one setting are slow."""
    meta = {
        "status": "SUCCESS",
        "result": result,
        "traceback": None,
        "children": backend.current_task_children(request),
        "date_done": datetime.now(backend.app.timezone).isoformat(),
    }
    if group := getattr(request, "group", None):
        meta["group_id"] = group
    if parent := getattr(request, "parent_id", None):
        meta["parent_id"] = parent
    return meta


def redis_overwrite(backend: Any, key: bytes, value: bytes, state: str) -> None:
    backend._set_with_state(key, value, state)


def redis_parts(backend: Any, group: str) -> Iterator[tuple[str, int | None, str, Any]]:
    """What a chord's members have reported to Redis: id, position, state and result."""
    key = backend.get_key_for_group(group, ".j")
    if backend._chord_zset:
        entries = backend.client.zrange(key, 0, -1, withscores=True)
    else:
        entries = [(entry, float("inf")) for entry in backend.client.lrange(key, 0, -1)]
    for entry, score in entries:
        _, task_id, state, result = backend.decode(entry)
        if state in backend.EXCEPTION_STATES:
            result = backend.exception_to_python(result)
        yield task_id, None if score == float("inf") else int(score), state, result


def before_recount(backend: Any, request: Any) -> None:
    """Lets a chord on Redis be completed again by a member whose process died in the join."""
    if not is_redis(backend):
        return
    if REDIS_COUNTS_BY_SCRIPT:
        # That process has the join to itself for some seconds.
        key = backend.get_key_for_group(request.group, ".c")
        if backend.client.get(key) not in (None, b"done", "done"):
            backend.client.delete(key)
    elif backend._chord_zset and (place := request.group_index) is not None:
        # A second ending would be counted beside the first.
        key = backend.get_key_for_group(request.group, ".j")
        for entry in backend.client.zrangebyscore(key, place, place):
            if backend.decode(entry)[1] == request.id:
                backend.client.zrem(key, entry)


def forget_chord(backend: Any, group: str) -> None:
    """Clears whatever a counting backend still has of a chord."""
    if is_redis(backend):
        keys = [backend.get_key_for_group(group, key) for key in (".j", ".t", ".s", ".d", ".c")]
        backend.client.delete(*keys)
    elif is_django(backend):
        django_counter(group).delete()
    elif getattr(backend, "implements_incr", False):
        backend.delete(backend.get_key_for_chord(group))


def django_counter(group: str) -> Any:
    from django_celery_results.models import ChordCounter

    return ChordCounter.objects.filter(group_id=group)
