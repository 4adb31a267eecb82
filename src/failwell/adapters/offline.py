"""The private names of Celery that only the test mode needs."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from billiard import common as billiard_common
from celery import Task, _state
from celery.app import trace
from celery.worker import state as worker_state
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu.pools import ProducerPool
from kombu.transport import virtual

#: As a value for ``swapped``: no entry.
ABSENT = object()

#: What a transport says of itself if it can broadcast, as remote control needs.
WITH_BROADCASTS = virtual.Transport.implements.extend(exchange_type={"direct", "topic", "fanout"})

#: More than a task ever holds at once.
_CONNECTIONS = 20


@contextmanager
def swapped(entries: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    def put(new: dict[str, Any]) -> None:
        for name, value in new.items():
            if value is ABSENT:
                entries.pop(name, None)
            else:
                entries[name] = value

    before = {name: entries.get(name, ABSENT) for name in values}
    put(values)
    try:
        yield
    finally:
        put(before)


@contextmanager
def rewired(app: Any, connect: Callable[[], Any], backend: Any) -> Iterator[None]:
    """Points the app, and all that it has cached, at another broker and result backend."""
    connections = connect().Pool(_CONNECTIONS)
    producers = ProducerPool(connections, limit=_CONNECTIONS)
    own = {"_connection": lambda *_, **__: connect(), "_pool": connections, "control": ABSENT}
    own |= {"_backend_cache": backend, "use_fast_trace_task": False}
    cached = dict.fromkeys(("send_task_message", "_event_dispatcher"), ABSENT)
    # Under Django's namespace, the name with the prefix outranks the plain one.
    not_eager = dict.fromkeys(app.conf._to_keys("task_always_eager"), False)
    with ExitStack() as stack:
        stack.enter_context(swapped(vars(app), **own))
        stack.enter_context(swapped(vars(app.amqp), _producer_pool=producers, **cached))
        stack.enter_context(swapped(app.conf.changes, **not_eager))
        for task in app.tasks.values():
            if task._backend is not None:
                stack.enter_context(swapped(vars(task), _backend=backend))
        stack.callback(_state._set_current_app, _state._tls.current_app)
        app.set_current()
        yield


@contextmanager
def worker_process(on_call: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """What Celery keeps for a whole worker process. ``on_call`` sees each call of a task."""
    plain, was_protected = Task.__call__, getattr(Task, "_stackprotected", False)
    trace._install_stack_protection()
    protected = Task.__call__

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_call(self, args, kwargs)
        return protected(self, *args, **kwargs)

    Task.__call__ = call
    revoked, requests = set(worker_state.revoked), set(worker_state.requests)
    succeeded, stamps = set(worker_state.successful_requests), dict(worker_state.revoked_stamps)
    try:
        yield
    finally:
        Task.__call__, Task._stackprotected = plain, was_protected
        for task_id in set(worker_state.requests) - requests:
            worker_state.task_ready(worker_state.requests[task_id])
        for task_id in set(worker_state.revoked) - revoked:
            worker_state.revoked.discard(task_id)
        for task_id in set(worker_state.successful_requests) - succeeded:
            worker_state.successful_requests.discard(task_id)
        worker_state.revoked_stamps.clear()
        worker_state.revoked_stamps.update(stamps)


@contextmanager
def expiring_only_if(app: Any, is_overdue: Callable[[Request], bool]) -> Iterator[None]:
    """Celery goes by the real clock, by which a slow test would let its messages expire."""
    plain = Request.maybe_expire

    def maybe_expire(self: Request) -> Any:
        return (self.app is not app or is_overdue(self)) and plain(self)

    Request.maybe_expire = maybe_expire
    try:
        yield
    finally:
        Request.maybe_expire = plain


def would_join_reports(app: Any) -> bool:
    """``Results.joins_reports`` for the app's own backend, which is not made. Redis by default."""
    name = str(app.backend_cls or app.conf.result_backend or "redis")
    return name.lower().startswith(("redis", "sentinel"))


def body_replaced(task: Any, body: Callable[..., Any]) -> Any:
    """Inside the wrapper of ``autoretry_for``, so that it sees what ``body`` raises."""
    return swapped(vars(task), **{"_orig_run" if hasattr(task, "_orig_run") else "run": body})


@contextmanager
def traced_by(task: Any, tracer: Callable[..., Any]) -> Iterator[None]:
    before = task.__trace__
    with swapped(vars(task), _failwell_trace=ABSENT):
        task.__trace__ = tracer
        try:
            yield
        finally:
            task.__trace__ = before


def tell_task_to_exit(told: bool) -> None:
    """The flag that a pool process sets when it gets a signal to end."""
    billiard_common._should_have_exited[0] = told


class _Strategies:
    """Made for each message, so that a task may be defined or changed at any time."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    def __getitem__(self, name: str) -> Any:
        app = self._consumer.app
        task = app.tasks[name]
        with swapped(vars(task), Request=vars(task).get("Request", ABSENT)):
            return task.start_strategy(app, self._consumer)


class OfflineConsumer(Consumer):
    """Celery's handling of a message, without the connection and the event loop around it."""

    hub = event_dispatcher = None
    disable_rate_limits = True
    connection_errors = on_task_message = ()
    _maximum_prefetch_restored = True

    def __init__(
        self, app: Any, hostname: str, pool: Any, timer: Any, run: Callable[[Any], None]
    ) -> None:
        self.app, self.hostname, self.pool, self.timer = app, hostname, pool, timer
        self.on_task_request = run
        self.controller = SimpleNamespace(state=worker_state)
        self.qos = SimpleNamespace(increment_eventually=bool, decrement_eventually=bool)
        self.strategies, self.task_buckets = _Strategies(self), dict[str, Any]()

    def call_soon(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call_soon_ack = call_soon
