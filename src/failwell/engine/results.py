"""Celery's results of steps other than the one that is running."""

import copy
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import ChordError, TaskRevokedError, WorkerLostError

from failwell.adapters import compat
from failwell.adapters.results import results_in
from failwell.adapters.results.base import StoredResult, is_refusal, printable
from failwell.context import AppContext
from failwell.core import marks
from failwell.core.canvas import Leaf
from failwell.core.exceptions import message_of, root_cause
from failwell.engine.containment import Contained
from failwell.errors import QUIET


def backend_for(context: AppContext, task_name: str) -> Backend:
    task = context.task(task_name)
    return context.app.backend if task is None else task.backend


def stores_errors(context: AppContext, task_name: str, options: Mapping[str, Any]) -> bool:
    """Celery's rule for where an error is stored."""
    task, conf = context.task(task_name), context.app.conf
    own = conf.task_ignore_result if task is None else task.ignore_result
    anyway = (
        conf.task_store_errors_even_if_ignored
        if task is None
        else task.store_errors_even_if_ignored
    )
    return bool(anyway or not compat.ignores_result(own, options))


def context_for(context: AppContext, leaf: Leaf) -> Context:
    """The request that a step would have had. A backend may store any part of it."""
    options = dict(leaf.options)
    if context.app.conf.result_extended:
        with suppress(Exception):  # A router may need the argument that the step never got.
            call = (leaf.signature.get("args") or (), leaf.signature.get("kwargs") or {})
            options = compat.routed(context.app, context.task(leaf.task), leaf.task, options, *call)
    stamps = {name: options.get(name) for name in options.get("stamped_headers") or ()}
    not_properties = {*compat.NOT_PROPERTIES, *stamps, marks.ALLOW, marks.ON_END, marks.UNDO}
    properties = {name: value for name, value in options.items() if name not in not_properties}
    headers = options.get("headers") or {}
    request = Context({**leaf.signature, **leaf.options, **headers}, id=leaf.id, headers=headers)
    request.stamps, request.correlation_id = stamps, leaf.id
    request.properties = {"correlation_id": leaf.id, **properties}
    request.delivery_info = _delivery_info(options)
    request.group, request.chord = leaf.options.get("group_id"), None
    if leaf.chord_slot:
        request.group, request.group_index, request.chord = leaf.chord_slot
    return request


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


def bare_context(step_id: str, task: str | None = None) -> Context:
    """For a step whose message is not at hand. It has the parts that every real request has."""
    empty: dict[str, Any] = {"kwargs": {}, "headers": {}, "properties": {}, "delivery_info": {}}
    return Context(empty, id=step_id, task=task, args=())


def store(
    backend: Backend, request: Context, state: str, error: BaseException, trace: str | None
) -> bool:
    """Stores an ending, in plainer words if it is refused. False if it could not be stored.

    Only an outage raises, so that nothing else depends on this one result.
    """
    results = results_in(backend)
    trace = trace and results.storable(trace)
    with Contained("store the result of", request.task, request.id, but_outages=True):
        if isinstance(root_cause(error, ChordError), WorkerLostError):
            # A loss is inferred, and a success is known. Some backends would not keep it.
            if results.read(request.id).succeeded:
                return True
        try:
            backend.store_result(request.id, error, state, traceback=trace, request=request)
        except Exception as refusal:
            if not is_refusal(refusal):
                raise
            _store_plainly(backend, request, state, error)
        return True
    return False


def _store_plainly(backend: Backend, request: Context, state: str, error: BaseException) -> None:
    text = printable(message_of(error, 1000), "ascii")
    # Whoever reads it tells a stop, a cancel and a revoke from a failure by these classes.
    kind = next((one for one in (*QUIET, TaskRevokedError) if type(error) is one), None)
    plain = kind(text) if kind else Exception(f"{type(error).__name__}: {text}")
    try:
        backend.store_result(request.id, plain, state, request=request)
    except Exception as refusal:
        if not is_refusal(refusal):
            raise
        request = copy.copy(request)
        request.update(args=(), kwargs={}, argsrepr="", kwargsrepr="")
        backend.store_result(request.id, plain, state, request=request)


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
    request: Context | None = None,
) -> None:
    """For a step that may be known only from the plan. It never replaces a final state."""
    backend = backend_for(context, task)
    if results_in(backend).readable and stores_errors(context, task, {}):
        with Contained("read the result of", task, step_id, but_outages=True):
            if not results_in(backend).read(step_id).ready:
                store(backend, request or bare_context(step_id, task), state, error, None)


def read(context: AppContext, task_name: str, step_id: str) -> StoredResult:
    return results_in(backend_for(context, task_name)).read(step_id)


def successes(backend: Backend, step_ids: Sequence[str]) -> dict[str, object]:
    found = results_in(backend).read_many(step_ids).items()
    return {name: stored.value for name, stored in found if stored.succeeded}


def restore(backend: Backend, values: Mapping[str, object], tick: Callable[[], None]) -> None:
    """Puts back results that have expired, or are about to. ``tick`` is called as it goes."""
    results = results_in(backend)
    for step_id, value in values.items():
        tick()
        if results.read(step_id).succeeded:
            results.prolong(step_id)
        else:
            backend.store_result(step_id, value, states.SUCCESS, request=bare_context(step_id))


def forget_failures(
    backend: Backend,
    step_ids: Sequence[str],
    request_of: Callable[[str], Context],
    given_up: Container[str],
) -> None:
    """A step that was ``given_up`` may have stored a success since, which does not count."""
    results = results_in(backend)
    found = results.read_many(step_ids).items()
    results.forget(
        [name for name, one in found if name in given_up or not one.succeeded], request_of
    )
