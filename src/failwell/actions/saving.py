"""What the journal is told about a step as it starts: its arguments, plan and message."""

import base64
import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from celery.utils.saferepr import saferepr

from failwell.actions.site import Site
from failwell.journal.store import TASK, Claim, key
from failwell.model import canvas, marks, records
from failwell.model import ticket as tickets
from failwell.model.canvas import Node, Walk
from failwell.model.message import Message, pack_value
from failwell.model.records import Row, dump
from failwell.model.redact import SUMMARY_LENGTH, Parameters, Redactor, shorten
from failwell.model.ticket import Ticket, digest

Request = Mapping[str, Any]


@lru_cache(maxsize=4096)
def _parameters(task: Any) -> Parameters:
    try:
        found = inspect.signature(task.run).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return Parameters()
    fixed = [one for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    rest = next((one.name for one in found if one.kind is one.VAR_POSITIONAL), None)
    required = sum(one.default is one.empty for one in fixed)
    return Parameters(tuple(one.name for one in fixed), rest, required)


def _named(site: Site, task: Any, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    name = getattr(task, "name", None)
    if name in ("celery.map", "celery.starmap") and "it" in kwargs:
        inner = _parameters(site.task((kwargs.get("task") or {}).get("task", "")))
        calls = [[item] if name == "celery.map" else item for item in kwargs["it"]]
        kwargs = kwargs | {"it": [dict(inner.name(call, {})) for call in calls]}
    return _parameters(task).name(args, kwargs)


def _own_reprs(request: Request, ticket: Ticket | None) -> list[str | None]:
    """For the args and then the kwargs, the text that the sender chose to show, if any."""
    flags = ticket.flags if ticket else ""
    if tickets.OWN_REPR not in flags and tickets.FOREIGN not in flags:
        return [None, None]
    texts: list[str | None] = []
    for name in ("args", "kwargs"):
        given = str(request.get(name + "repr") or "")
        may_be = given or tickets.OWN_REPR in flags
        own = may_be and not _is_made_from(given, request.get(name) or ())
        texts.append(given if own else None)
    return texts


def _is_made_from(text: str, value: Any) -> bool:
    """JSON turns tuples into lists, and Celery cuts long text short."""
    made, seen = ("".join(filter(str.isalnum, one[:400])) for one in (saferepr(value, 1024), text))
    return made[:100] == seen[:100]


def redactor_for(site: Site, task: Any, request: Request, ticket: Ticket | None = None) -> Redactor:
    redactor = Redactor(site.settings.redact)
    redactor.learn(dict(_named(site, task, request.get("args") or (), request.get("kwargs") or {})))
    for name, given in zip(("args", "kwargs"), _own_reprs(request, ticket), strict=True):
        if given is not None:
            redactor.learn(request.get(name), shown=given or " ")
    return redactor


def arguments(site: Site, task: Any, request: Request, ticket: Ticket) -> str:
    if request["task"] == canvas.UNLOCK:
        return ""
    args, kwargs = request.get("args") or (), request.get("kwargs") or {}
    own_args, own_kwargs = _own_reprs(request, ticket)
    if not (args or kwargs or own_args or own_kwargs):
        return ""
    named, redactor = _named(site, task, args, kwargs), Redactor(site.settings.redact)
    if own_args is None and own_kwargs is None:
        return redactor.summary(named)
    redactor.learn({name: value for name, value in named if redactor.is_secret(name)})
    first_keyword = len(named) - len(kwargs)
    texts = (
        redactor.summary(named[:first_keyword]) if own_args is None else own_args,
        redactor.summary(named[first_keyword:]) if own_kwargs is None else own_kwargs,
    )
    return shorten(redactor.scrub(", ".join(filter(None, texts))), SUMMARY_LENGTH)


def _carries_unsaved(site: Site, request: Request) -> bool:
    return bool(site.unsaved_tasks) and any(
        signature.get("task") in site.unsaved_tasks and (signature["args"] or signature["kwargs"])
        for signature in canvas.embedded(request)
    )


def why_not_to_keep(site: Site, request: Request, size: int) -> str | None:
    if _carries_unsaved(site, request):
        return "it carries the arguments of a later task that has resumable=False"
    if request["task"] in site.unsaved_tasks:
        return "the task has resumable=False"
    if size > (limit := site.settings.max_message_bytes):
        return f"it is over failwell_max_message_bytes ({limit:,} bytes)"
    return None


def message_to_keep(site: Site, message: Message, request: Request) -> tuple[bytes, Row]:
    """The message or its outline, and what the step's row must say about that."""
    why = why_not_to_keep(site, request, len(message.body))
    if why is None:
        return message.pack(), {}
    limit, later = site.settings.max_message_bytes, _carries_unsaved(site, request)
    outline = message.outline(request, keep_later=not later)
    complete = not later and len(outline.body) <= limit
    if not later and not complete:
        outline = message.outline(request, keep_later=False)
    note = f"Its message was not saved, so it cannot be run again: {why}."
    return outline.pack(), {"unsaved": "own" if complete else "all", "notes": [note]}


def add_plan(site: Site, claim: Claim, request: Request, message: Message) -> list[tuple[str, str]]:
    """Adds what follows the step to its claim. Returns the chords that this covers."""
    step_id, task = str(request["id"]), request["task"]
    ids, tasks = {step_id}, {task}
    _add_handlers(claim, request, message)

    def record(name: str, walk: Walk, first: list[Node]) -> list[canvas.Seat]:
        seated = [leaf for leaf in walk.leaves if leaf.seat]
        ends = [
            Node(canvas.join_id(leaf.seat.group), None, [leaf.id]) for leaf in seated if leaf.seat
        ]
        if walk.nodes:
            plan = {"by": claim.token, "nodes": [*first, *walk.nodes, *ends]}
            claim.fields[records.PLAN + name] = dump(plan)
        ids.update(walk.ids)
        for leaf in walk.leaves:
            tasks.add(leaf.task)
            _add_handlers(claim, leaf.options, message)
        return canvas.joins([leaf.seat for leaf in seated])

    seats = record(claim.token, canvas.following(step_id, request), [Node(step_id, task, ())])
    if own := canvas.seat_of(request.get("group"), None, request.get("chord")):
        seats.append(own)
    elif request.get("group"):
        ids.add(str(request["group"]))
    covered = []
    while seats:
        group, _, body = seats.pop()
        if (claim.run, group) not in site.planned:
            covered.append((claim.run, group))
            ids.add(group)
            join = Node(canvas.join_id(group), None, ())
            seats += record(digest(group), canvas.body_of(group, body), [join])
    claim.ids = [key(one) for one in ids]
    claim.tags = [key(TASK + name) for name in tasks if name != canvas.UNLOCK]
    return covered


def _add_handlers(claim: Claim, holder: Request, message: Message) -> None:
    for name, signature, when in holder.get(marks.ON_END) or ():
        packed = base64.b64encode(pack_value(signature, message.serializer)).decode()
        claim.fields[records.HANDLER + name] = dump({"when": when, "signature": packed})
        claim.care = max(claim.care, records.FINISH)
