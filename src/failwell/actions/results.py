"""Celery's results of steps other than the one that is running."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from celery import states
from celery.app.task import Context

from failwell import compat
from failwell.actions.site import Site
from failwell.model.canvas import Leaf
from failwell.model.message import moment


def backend_for(site: Site, task_name: str) -> Any:
    task = site.task(task_name)
    return site.app.backend if task is None else task.backend


def stores_errors(site: Site, task_name: str, options: Mapping[str, Any]) -> bool:
    """Celery's rule for where an error is stored."""
    task, conf = site.task(task_name), site.app.conf
    ignore = options.get("ignore_result")
    if ignore is None:
        ignore = conf.task_ignore_result if task is None else task.ignore_result
    anyway = (
        conf.task_store_errors_even_if_ignored
        if task is None
        else task.store_errors_even_if_ignored
    )
    return bool(not ignore or anyway)


def context_for(leaf: Leaf) -> Any:
    """The request that a step would have had."""
    context = Context({**leaf.signature, **leaf.options}, id=leaf.id, headers={})
    context.group, context.chord = leaf.options.get("group_id"), None
    if leaf.seat:
        context.group, context.group_index, context.chord = leaf.seat
    return context


def store_all(
    site: Site, leaves: Iterable[Leaf], state: str, error: BaseException, trace: str | None
) -> None:
    for leaf in leaves:
        if stores_errors(site, leaf.task, leaf.options):
            backend = backend_for(site, leaf.task)
            backend.store_result(leaf.id, error, state, traceback=trace, request=context_for(leaf))


def store_by_id(site: Site, step_id: str, task: str, state: str, error: BaseException) -> None:
    """For a step known only from the plan. It never replaces a final state."""
    backend = backend_for(site, task)
    if compat.is_readable(backend) and stores_errors(site, task, {}):
        if meta_of(backend, step_id)["status"] not in states.READY_STATES:
            backend.store_result(step_id, error, state, request=Context(id=step_id, task=task))


def meta_of(backend: Any, step_id: str) -> dict[str, Any]:
    if not compat.is_readable(backend):
        return {"status": states.PENDING, "result": None}
    return compat.fresh_meta(backend, step_id)


def stored_since(meta: Mapping[str, Any], start: int) -> bool:
    """Whether a result can be this attempt's, and not that of an earlier use of the id."""
    clock_skew = 5
    done = moment(meta.get("date_done"))
    return done is None or done >= start / 1000 - clock_skew


def stand_in_id(step_id: str) -> str:
    """Where a chord member's ending is stored when its own result must be left alone."""
    return f"{step_id}.failwell"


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
            backend.store_result(step_id, value, states.SUCCESS, request=Context(id=step_id))
        elif getattr(backend, "supports_autoexpire", False) and backend.expires:
            backend.expire(backend.get_key_for_task(step_id), backend.expires)


def forget_failures(backend: Any, step_ids: Sequence[str]) -> None:
    metas = _metas(backend, step_ids).items()
    failed = [name for name, meta in metas if meta["status"] != states.SUCCESS]
    if compat.is_redis(backend) and failed:
        backend.client.delete(*map(backend.get_key_for_task, failed))
        return
    for step_id in failed:
        backend.forget(step_id)
