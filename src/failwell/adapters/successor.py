"""Sends the step that follows a step as ``Task.apply_async`` would, with less of its work.

Routers, signals and retries are still Celery's. It steps aside for whatever it does not know.
"""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from celery import Celery, Task
from celery.result import AsyncResult
from celery.utils.functional import maybe_list
from celery.utils.nodenames import anon_nodename
from celery.utils.saferepr import saferepr

from failwell.adapters import compat

_NEEDED = frozenset(("task_id", "parent_id", "root_id", "reply_to"))
_KNOWN = _NEEDED | {"chain", "link", "link_error", "group_id", "group_index", "chord"}
_KNOWN |= {"queue", "priority"}
#: What Celery would put into the message if a router gave it.
_IN_THE_HEADERS = frozenset(("origin", "argsrepr", "kwargsrepr", "stamped_headers"))


class _Settings(NamedTuple):
    """Reading these is most of what is spared."""

    #: The app's own changes to its settings, as they were then.
    changes: dict[str, Any]
    is_usual: bool
    sends_event: bool
    repr_levels: int
    origin: str


@lru_cache(maxsize=16)
def _read(app: Celery, pid: int) -> _Settings:
    conf = app.conf
    is_usual = conf.task_protocol == 2 and not conf.task_always_eager
    read = conf.task_send_sent_event, conf.task_repr_maxlevels
    return _Settings(dict(conf.changes), is_usual, *read, anon_nodename())


def _settings(app: Celery) -> _Settings:
    if _read(app, os.getpid()).changes != app.conf.changes:
        _read.cache_clear()
    return _read(app, os.getpid())


def _is_celerys(*methods: Callable[..., Any]) -> bool:
    """Neither overridden nor wrapped, as tracing libraries do."""
    return all(
        not hasattr(one, "__wrapped__")
        and getattr(one, "__globals__", {}).get("__package__") == "celery.app"
        for one in methods
    )


def send(
    task: Task, plain: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
) -> AsyncResult:
    """``plain`` is the task's own ``apply_async``."""
    sent = _send_directly(task, plain, args, kwargs, options)
    return plain(args, kwargs, **options) if sent is None else sent


def _send_directly(
    task: Task, plain: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
) -> AsyncResult | None:
    if not (compat.KNOWS_SENDING and options.keys() <= _KNOWN and all(map(options.get, _NEEDED))):
        return None
    app = task.app
    amqp, settings, routing = app.amqp, _settings(app), dict(task._get_exec_options())
    hard, soft = routing.pop("time_limit"), routing.pop("soft_time_limit")
    if not (
        settings.is_usual
        and routing.pop("expires") is None
        and not (task.time_limit and (task.soft_time_limit or 0) > task.time_limit)
        and not (task.__v2_compat__ or task._dump_pydantic_arguments)
        and _is_celerys(plain, task.shadow_name, app.send_task, amqp.create_task_message)
    ):
        return None
    if task.typing and (check := compat.argument_check(task)):
        check(*(args or ()), **(kwargs or {}))
    routing |= {name: options[name] for name in options.keys() & ("queue", "priority")}
    routing = amqp.router.route(routing, task.name, args, kwargs, task)
    if not _IN_THE_HEADERS.isdisjoint(routing):
        return None
    step_id, ignored = options["task_id"], task.ignore_result
    message = amqp.create_task_message(
        step_id,
        task.name,
        args,
        kwargs,
        group_id=options.get("group_id"),
        group_index=options.get("group_index"),
        chord=options.get("chord"),
        callbacks=maybe_list(options.get("link")),
        errbacks=maybe_list(options.get("link_error")),
        reply_to=options["reply_to"],
        time_limit=hard,
        soft_time_limit=soft,
        create_sent_event=settings.sends_event,
        root_id=options["root_id"],
        parent_id=options["parent_id"],
        chain=options.get("chain"),
        origin=settings.origin,
        ignore_result=ignored,
        argsrepr=saferepr(args or (), amqp.argsrepr_maxsize, settings.repr_levels),
        kwargsrepr=None if kwargs else "{}",
    )
    with app.producer_or_acquire() as producer, compat.library_errors(producer):
        if not ignored:
            app.backend.on_task_call(producer, step_id)
        amqp.send_task_message(producer, task.name, message, **routing)
    result = task.AsyncResult(step_id)
    result.ignored = ignored
    if parent := app.current_worker_task:
        parent.add_trail(result)
    return result
