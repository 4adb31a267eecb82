"""Mends the canvases that Celery would send wrongly.

Celery hands what follows a signature to it in the option ``chain``, last step first.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery.canvas import Signature, group

from failwell.adapters import compat
from failwell.core import canvas, marks


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """A worker passes these even if they are empty, which only a single task ignores."""
    kept = dict(options)
    if kept.get("priority") is None:
        kept.pop("priority", None)
    if not kept.get("chain"):
        kept.pop("chain", None)
    return kept


def is_known(members: object) -> bool:
    """Whether they can be gone through without running a generator."""
    return type(members) in (list, tuple) or getattr(members, "_regen__done", False)


def send_group(
    send: Callable[..., Any],
    members: group,
    /,
    args: Any = None,
    kwargs: Any = None,
    *more: Any,
    **options: Any,
) -> Any:
    """Joins a group before what follows it, where Celery would go on from each member.

    Celery does that itself for a group in a chain, but not for one that ends a chord's body.
    """
    rest = options.get("chain") or members.options.get("chain")
    if not rest or (len(members.tasks) == 1 and members.tasks[0]["subtask_type"] != "group"):
        return send(members, args, kwargs, *more, **options)
    app = members.app
    options = members.options | options
    for name in ("chain", "group_id", "producer", "add_to_parent"):
        options.pop(name, None)
    body = marks.copy_of(app.signature(rest[-1])).set(**given({"chain": rest[:-1]}))
    if app.conf.task_inherit_parent_priority:
        body.set(**given({"priority": options.get("priority")}))
    header = marks.copy_of(members).replace(options=options)
    for part in canvas.nested(header):
        # Celery has put the group into the header of the chord whose body it is.
        part["options"].pop("group_id", None)
    if not app.conf.task_allow_error_cb_on_chord_header:
        # As in any chord, the body calls the errbacks that it shares with the header.
        canvas.drop_errbacks(header, set(map(canvas.errback_key, canvas.errbacks_of(body))))
    return compat.Chord(header, body, app=app).run(header, body, args, kwargs=kwargs).parent


def resent_step(workflow: canvas.Sig, step_id: str) -> dict[str, Any] | None:
    """The options of that step's ``signature_from_request``, if the workflow has it in series."""
    kind, options = workflow.get("subtask_type"), workflow["options"]
    if kind not in canvas.COMPOSITE:
        return options if options.get("task_id") == step_id and "chain" in options else None
    # A group's member keeps its own ``chain``.
    parts = workflow["kwargs"].get("tasks" if kind == "chain" else "body")
    return next(filter(None, (resent_step(one, step_id) for one in canvas.listed(parts))), None)


@contextmanager
def rest_after(workflow: Signature, own: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The options with which to send a workflow that has a resent step in it.

    Celery would overwrite the rest of that step's chain. As with ``replace``, it goes on after
    the whole workflow; unless the task has put it there itself.
    """
    ids = {part["options"].get("task_id") for part in canvas.nested(workflow)}
    rest, own["chain"] = own["chain"], None
    try:
        missing = ids.isdisjoint(canvas.following("", {"chain": rest}).ids)
        yield given({"chain": missing and rest})
    finally:
        own["chain"] = rest
