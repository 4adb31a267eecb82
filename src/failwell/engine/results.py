"""Celery's results of steps other than the one that is running."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import ChordError, TaskRevokedError, WorkerLostError

from failwell.adapters import compat
from failwell.adapters.outages import is_outage
from failwell.context import AppContext
from failwell.core import marks
from failwell.core.canvas import Leaf
from failwell.core.exceptions import message_of, root_cause
from failwell.core.message import moment
from failwell.engine.containment import STEERING, Contained
from failwell.errors import Cancelled, Stopped

_STAND_IN = ".failwell"


def backend_for(context: AppContext, task_name: str) -> Any:
    task = context.task(task_name)
    return context.app.backend if task is None else task.backend


def stores_errors(context: AppContext, task_name: str, options: Mapping[str, Any]) -> bool:
    """Celery's rule for where an error is stored."""
    task, conf = context.task(task_name), context.app.conf
    ignore = options.get("ignore_result")
    if ignore is None:
        ignore = conf.task_ignore_result if task is None else task.ignore_result
    anyway = (
        conf.task_store_errors_even_if_ignored
        if task is None
        else task.store_errors_even_if_ignored
    )
    return bool(not ignore or anyway)


def context_for(context: AppContext, leaf: Leaf) -> Any:
    """The request that a step would have had. A backend may store any part of it."""
    options = dict(leaf.options)
    if context.app.conf.result_extended:
        with suppress(Exception):  # A router may need the argument that the step never got.
            call = (leaf.signature.get("args") or (), leaf.signature.get("kwargs") or {})
            options = compat.routed(context.app, context.task(leaf.task), leaf.task, options, *call)
    stamps = {name: options.get(name) for name in options.get("stamped_headers") or ()}
    not_properties = {*compat.NOT_PROPERTIES, *stamps, marks.ALLOW, marks.ON_END}
    properties = {name: value for name, value in options.items() if name not in not_properties}
    headers = options.get("headers") or {}
    live_request = Context(
        {**leaf.signature, **leaf.options, **headers}, id=leaf.id, headers=headers
    )
    live_request.stamps, live_request.correlation_id = stamps, leaf.id
    live_request.properties = {"correlation_id": leaf.id, **properties}
    live_request.delivery_info = _delivery_info(options)
    live_request.group, live_request.chord = leaf.options.get("group_id"), None
    if leaf.chord_slot:
        live_request.group, live_request.group_index, live_request.chord = leaf.chord_slot
    return live_request


def _delivery_info(options: Mapping[str, Any]) -> dict[str, Any]:
    queue, exchange = options.get("queue"), options.get("exchange")
    direct = getattr(getattr(queue, "exchange", None), "type", "direct") == "direct"
    key = options.get("routing_key")
    if queue and direct and not (exchange and key):
        exchange, key = "", getattr(queue, "name", queue)
    elif queue and not direct:
        exchange, key = exchange or queue.exchange, key or queue.routing_key
    name = getattr(exchange, "name", exchange)
    return {"exchange": name, "routing_key": key, "priority": options.get("priority")}


def bare_context(step_id: str, task: str | None = None) -> Any:
    """For a step whose message is not at hand. It has the parts that every real request has."""
    empty: dict[str, Any] = {"kwargs": {}, "headers": {}, "properties": {}, "delivery_info": {}}
    return Context(empty, id=step_id, task=task, args=())


def store(backend: Any, request: Any, state: str, error: BaseException, trace: str | None) -> bool:
    """Stores an ending, in plainer words if it is refused. False if it could not be stored.

    Only an outage raises, so that nothing else depends on this one result.
    """
    if compat.is_sqlalchemy(backend) or compat.is_django(backend):
        trace = trace and _printable(trace, "utf-8")
    with Contained("store the result of", request.task, request.id, but_outages=True):
        if isinstance(root_cause(error, ChordError), WorkerLostError):
            # A loss is inferred, and a success is known. Some backends would not keep it.
            if meta_of(backend, request.id)["status"] == states.SUCCESS:
                return True
        try:
            backend.store_result(request.id, error, state, traceback=trace, request=request)
        except Exception as refusal:
            if isinstance(refusal, STEERING) or is_outage(refusal):
                raise
            _store_plainly(backend, request, state, error)
        return True
    return False


def _store_plainly(backend: Any, request: Any, state: str, error: BaseException) -> None:
    text = _printable(message_of(error, 1000), "ascii")
    # Whoever reads it tells a stop, a cancel and a revoke from a failure by these classes.
    kind = next((one for one in (Stopped, Cancelled, TaskRevokedError) if type(error) is one), None)
    plain = kind(text) if kind else Exception(f"{type(error).__name__}: {text}")
    try:
        backend.store_result(request.id, plain, state, request=request)
    except Exception as refusal:
        if isinstance(refusal, STEERING) or is_outage(refusal):
            raise
        request = copy.copy(request)
        request.update(args=(), kwargs={}, argsrepr="", kwargsrepr="")
        backend.store_result(request.id, plain, state, request=request)


def _printable(text: str, encoding: str) -> str:
    """A database's text holds no NUL, and no half of a surrogate pair."""
    return text.replace("\0", "\\x00").encode(encoding, "backslashreplace").decode(encoding)


def store_all(
    context: AppContext, leaves: Iterable[Leaf], state: str, error: BaseException, trace: str | None
) -> set[str]:
    """Returns the ids of the steps whose results now show their ending."""
    return {
        leaf.id
        for leaf in leaves
        if stores_errors(context, leaf.task, leaf.options)
        and store(backend_for(context, leaf.task), context_for(context, leaf), state, error, trace)
    }


def store_by_id(
    context: AppContext,
    step_id: str,
    task: str,
    state: str,
    error: BaseException,
    request: Any = None,
) -> None:
    """For a step that may be known only from the plan. It never replaces a final state."""
    backend = backend_for(context, task)
    if compat.is_readable(backend) and stores_errors(context, task, {}):
        with Contained("read the result of", task, step_id, but_outages=True):
            if meta_of(backend, step_id)["status"] not in states.READY_STATES:
                store(backend, request or bare_context(step_id, task), state, error, None)


def meta_of(backend: Any, step_id: str) -> dict[str, Any]:
    """A stored result, past every cache. Its ``date_done`` has a time zone, or is ``None``."""
    nothing = {"status": states.PENDING, "result": None}
    if not compat.is_readable(backend):
        return nothing
    try:
        meta = compat.fresh_meta(backend, step_id)
    except Exception as error:
        if step_id.endswith(_STAND_IN) and not (isinstance(error, STEERING) or is_outage(error)):
            return nothing  # This backend takes only real ids, so it has no stand-in.
        raise
    done = meta.get("date_done")
    if isinstance(done, datetime) and done.tzinfo is None:
        zone = compat.naive_zone(backend)
        # Of an hour that comes twice in autumn, the later: the earlier would prove it stale.
        meta["date_done"] = zone and done.replace(tzinfo=zone, fold=1)
    return meta


def stored_since(meta: Mapping[str, Any], start: int) -> bool:
    """Whether a result can be this attempt's, and not that of an earlier use of the id."""
    clock_skew = 5
    done = moment(meta.get("date_done"))
    return done is None or done >= start / 1000 - clock_skew


def stand_in_id(step_id: str) -> str:
    """Where a chord member's ending is stored when its own result must be left alone."""
    return step_id + _STAND_IN


def _metas(backend: Any, step_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The results that exist. Their errors are left as they are stored."""
    if not compat.is_redis(backend):
        found = {step_id: meta_of(backend, step_id) for step_id in step_ids}
        return {name: meta for name, meta in found.items() if meta["status"] != states.PENDING}
    stored = backend.mget([backend.get_key_for_task(one) for one in step_ids]) if step_ids else ()
    return {name: backend.decode(one) for name, one in zip(step_ids, stored, strict=True) if one}


def successes(backend: Any, step_ids: Sequence[str]) -> dict[str, Any]:
    metas = _metas(backend, step_ids).items()
    return {name: meta["result"] for name, meta in metas if meta["status"] == states.SUCCESS}


def restore(backend: Any, values: Mapping[str, Any], tick: Callable[[], None]) -> None:
    """Puts back results that have expired, or are about to. ``tick`` is called as it goes."""
    for step_id, value in values.items():
        tick()
        if meta_of(backend, step_id)["status"] != states.SUCCESS:
            backend.store_result(step_id, value, states.SUCCESS, request=bare_context(step_id))
        elif getattr(backend, "supports_autoexpire", False) and backend.expires:
            backend.expire(backend.get_key_for_task(step_id), backend.expires)


def forget_failures(
    backend: Any, step_ids: Sequence[str], request_of: Callable[[str], Any]
) -> None:
    """Where a backend cannot forget a result, it is set back to PENDING under its own request."""
    metas = _metas(backend, step_ids).items()
    failed = [name for name, meta in metas if meta["status"] != states.SUCCESS]
    if compat.is_stock_redis(backend) and failed:
        backend.client.delete(*map(backend.get_key_for_task, failed))
        return
    for step_id in failed:
        try:
            backend.forget(step_id)
        except Exception as error:
            if is_outage(error):
                raise
            backend.store_result(step_id, None, states.PENDING, request=request_of(step_id))
