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
from failwell.model.redact import SUMMARY_LENGTH, Redactor, name_arguments, shorten
from failwell.model.ticket import Ticket, digest

Request = Mapping[str, Any]


@lru_cache(maxsize=4096)
def _parameters(task: Any) -> tuple[str, ...]:
    try:
        found = inspect.signature(task.run).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return ()
    return tuple(
        "*" * (one.kind is one.VAR_POSITIONAL) + one.name
        for one in found
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD, one.VAR_POSITIONAL)
    )


def _named(task: Any, request: Request) -> list[tuple[str, Any]]:
    return name_arguments(_parameters(task), request.get("args") or (), request.get("kwargs") or {})


def _own_repr(ticket: Ticket | None, request: Request) -> str | None:
    """The sender's ``argsrepr`` and ``kwargsrepr``, if it chose them."""
    flags = ticket.flags if ticket else ""
    if tickets.OWN_REPR not in flags and tickets.FOREIGN not in flags:
        return None
    given = f"{request.get('argsrepr') or ''} {request.get('kwargsrepr') or ''}"
    if tickets.OWN_REPR not in flags:
        made = f"{saferepr(request.get('args') or ())} {saferepr(request.get('kwargs') or {})}"
        # JSON turns tuples into lists, and Celery cuts long text short.
        plain, seen = ("".join(filter(str.isalnum, text[:400]))[:100] for text in (made, given))
        if plain == seen or not given.strip():
            return None
    return given


def redactor_for(site: Site, task: Any, request: Request, ticket: Ticket | None = None) -> Redactor:
    redactor = Redactor(site.settings.redact)
    redactor.learn(dict(_named(task, request)), shown=_own_repr(ticket, request) or "")
    return redactor


def arguments(site: Site, task: Any, request: Request, ticket: Ticket) -> str:
    if request["task"] == canvas.UNLOCK:
        return ""
    if (given := _own_repr(ticket, request)) is not None:
        text = redactor_for(site, task, request, ticket).scrub(given)
        return shorten(text.removesuffix(" {}").removeprefix("() "), SUMMARY_LENGTH)
    return Redactor(site.settings.redact).summary(_named(task, request))


def message_to_keep(site: Site, message: Message, request: Request) -> tuple[bytes, Row]:
    """The message or its outline, and what the step's row must say about that."""
    limit = site.settings.max_message_bytes
    later = site.unsaved_tasks and any(
        signature.get("task") in site.unsaved_tasks and (signature["args"] or signature["kwargs"])
        for signature in canvas.embedded(request)
    )
    if later:
        why = "it carries the arguments of a later task that has resumable=False"
    elif request["task"] in site.unsaved_tasks:
        why = "the task has resumable=False"
    elif len(message.body) > limit:
        why = f"it is over failwell_max_message_bytes ({limit:,} bytes)"
    else:
        return message.pack(), {}
    outline = message.outline(request, keep_later=not later)
    complete = not later and len(outline.body) <= limit
    if not later and not complete:
        outline = message.outline(request, keep_later=False)
    note = f"Its message was not saved, so it cannot be run again: {why}."
    return outline.pack(), {"unsaved": "own" if complete else "all", "notes": [note]}


def add_plan(site: Site, claim: Claim, request: Request, serializer: str) -> list[tuple[str, str]]:
    """Adds what follows the step to its claim. Returns the chords that this covers."""
    step_id, task = str(request["id"]), request["task"]
    ids, tasks = {step_id}, {task}
    _add_handlers(claim, request, serializer)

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
            _add_handlers(claim, leaf.options, serializer)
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


def _add_handlers(claim: Claim, holder: Request, serializer: str) -> None:
    for name, signature, when in holder.get(marks.ON_END) or ():
        packed = base64.b64encode(pack_value(signature, serializer)).decode()
        claim.fields[records.HANDLER + name] = dump({"when": when, "signature": packed})
        claim.care = max(claim.care, records.FINISH)
