"""Calls errbacks as Celery does, except that one which fails never costs another its call."""

import copy
import inspect
from functools import partial

from celery.app.task import Context
from celery.backends.base import Backend

from failwell.adapters import compat, pools
from failwell.context import AppContext, logger
from failwell.core import canvas
from failwell.core.canvas import ChordSlot, Sig, Walk
from failwell.core.redaction.redact import one_line
from failwell.errors import Stop, Stopped


def call(
    context: AppContext, backend: Backend, request: Context, error: BaseException, trace: str | None
) -> None:
    for errback in canvas.listed(request.errbacks):
        name = one_line(errback.get("task"))
        try:
            if _is_bound_handler(context, errback):
                context.app.signature(errback)(request, error, trace)
            else:
                single = copy.copy(request)
                single.errbacks = [errback]
                compat.call_errbacks(backend, single, error, trace)
        except (Stop, Stopped) as stop:
            logger.warning("Errback %s stopped: %s", name, one_line(stop.reason))
        except BaseException as raised:
            if compat.pool_told_us_to_exit() or pools.is_theirs(raised):
                raise
            logger.exception("Errback %s raised an exception", name)


def call_for_body(context: AppContext, backend: Backend, body: Sig, error: BaseException) -> None:
    """A chord cannot start its body. As Celery documents, each task of a group has its own call."""
    # Those that it shares with the next step are the chain's, and run once.
    after = canvas.listed((body.get("options") or {}).get("chain"))
    shared = set(map(canvas.errback_key, canvas.errbacks_of(after[-1]) if after else ()))
    done: set[str] = set()
    for part in canvas.members(body) if body.get("subtask_type") == "group" else [body]:
        leaves = canvas.body_of("", part).leaves
        request = Context({**part, "delivery_info": {}, "headers": {}})
        request.id = leaves[0].id if leaves else None
        due = {canvas.errback_key(one): one for one in canvas.errbacks_of(part, around=body)}
        request.errbacks = [one for key, one in due.items() if key not in done]
        done |= shared & due.keys()
        call(context, backend, request, error, None)


def _is_bound_handler(context: AppContext, errback: Sig) -> bool:
    """Celery sends a bound or class-based errback the task's id, even if it cannot take that."""
    task = context.task(errback.get("task", ""))
    if task is None or errback.get("immutable"):
        return False
    check = compat.argument_check(task)
    if check is not None and not isinstance(check, partial):
        return False

    def takes(count: int) -> bool:
        try:
            args = [None] * count + list(errback.get("args") or ())
            inspect.signature(task.run).bind(*args, **(errback.get("kwargs") or {}))
        except (TypeError, ValueError):
            return False
        return True

    return takes(3) and not takes(1)


def leave_to_outer_chord(context: AppContext, body: Sig) -> None:
    """Celery copies a chord's errback to the chords in its header, so it would run twice.

    This takes the copies off an inner chord's body.
    """
    options = body.get("options") or {}
    if not (options.get("chord") or body.get("subtask_type")):
        return
    if context.app.conf.task_allow_error_cb_on_chord_header:
        return
    outer = {
        canvas.errback_key(errback)
        for chord_slot, _ in canvas.chords_around(canvas.body_of("", body))
        for errback in canvas.errbacks_of(chord_slot.body)
    }
    if outer:
        canvas.drop_errbacks(body, outer)


def hint_if_misplaced(task: str, step_id: str, walk: Walk, own: ChordSlot | None) -> None:
    """For a failure with no errback of its own: was one meant for it?"""
    outer = list(canvas.chords_around(walk, own))
    if any(canvas.errbacks_of(chord_slot.body) for chord_slot, _ in outer):
        return
    skipped = [*walk.leaves, *(leaf for _, body in outer for leaf in body.leaves)]
    if guarded := next((leaf for leaf in skipped if leaf.options.get("link_error")), None):
        logger.warning(
            "Task %s[%s] failed and no errback ran: the one on %s covers only that step, which "
            "was skipped. Put .on_error() on the whole chain.",
            *map(one_line, (task, step_id, guarded.task)),
        )
