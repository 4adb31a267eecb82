"""What the journal is told about a step as it starts: its arguments, plan and message."""

import base64
import inspect
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from failwell.context import AppContext
from failwell.core import canvas, marks, outline, records
from failwell.core import ticket as tickets
from failwell.core.canvas import Node, Walk
from failwell.core.exceptions import EXTRA
from failwell.core.message import EMBEDDED, Message, pack_value
from failwell.core.records import Row, dump
from failwell.core.redaction import reprs
from failwell.core.redaction.redact import MASK, SUMMARY_LENGTH, Parameters, Redactor, shorten
from failwell.core.ticket import Ticket, digest
from failwell.errors import FailwellError
from failwell.store.interface import TASK, Claim, key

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


def _named(context: AppContext, task: Any, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    name = getattr(task, "name", None)
    if name in ("celery.map", "celery.starmap") and "it" in kwargs:
        inner = _parameters(context.task((kwargs.get("task") or {}).get("task", "")))
        calls = [[item] if name == "celery.map" else item for item in kwargs["it"]]
        kwargs = kwargs | {"it": [dict(inner.name(call, {})) for call in calls]}
    return _parameters(task).name(args, kwargs)


def own_reprs(context: AppContext, request: Request, ticket: Ticket | None) -> dict[str, str]:
    """Those of the headers ``argsrepr`` and ``kwargsrepr`` that somebody has masked."""
    amqp, found = context.app.amqp, {}
    for name, limit in (("args", amqp.argsrepr_maxsize), ("kwargs", amqp.kwargsrepr_maxsize)):
        given, value = request.get(name + "repr"), request.get(name)
        if given in ("()", "{}") and not value:
            continue
        # A client in another language sends none. Celery's always does, so there it was removed.
        if given is None and (ticket is None or tickets.FOREIGN in ticket.flags):
            continue
        text = str(given or "")
        if reprs.is_masked(text, value or (), limit, _repr_levels(context)):
            found[name + "repr"] = text
    return found


@lru_cache(maxsize=16)
def _repr_levels(context: AppContext) -> int:
    """Reading one of Celery's settings takes longer than the whole check."""
    return int(context.app.conf.get("task_repr_maxlevels", 3) or 20)


def redactor_for(
    context: AppContext, task: Any, request: Request, ticket: Ticket | None = None
) -> Redactor:
    redactor = Redactor(context.settings.redact)
    redactor.learn(
        dict(_named(context, task, request.get("args") or (), request.get("kwargs") or {}))
    )
    for header, given in own_reprs(context, request, ticket).items():
        redactor.learn(request.get(header.removesuffix("repr")), shown=given or " ")
    call = {"task": getattr(task, "name", ""), "kwargs": {}, **request}
    redactor.withhold(outline.arguments_for(context.unsaved_tasks, call))
    return redactor


def arguments(context: AppContext, task: Any, request: Request, ticket: Ticket) -> str:
    if request["task"] == canvas.UNLOCK:
        return ""
    args, kwargs = request.get("args") or (), request.get("kwargs") or {}
    if context.unsaved_tasks and outline.is_for(request, context.unsaved_tasks):
        return MASK if args or kwargs else ""
    masked = own_reprs(context, request, ticket)
    if not (args or kwargs or masked):
        return ""
    named = _named(context, task, args, kwargs)
    if not masked:
        return Redactor(context.settings.redact).summary(named)
    redactor, first_keyword = redactor_for(context, task, request, ticket), len(named) - len(kwargs)
    texts = (
        masked.get("argsrepr", redactor.summary(named[:first_keyword])),
        masked.get("kwargsrepr", redactor.summary(named[first_keyword:])),
    )
    return shorten(redactor.scrub(", ".join(filter(None, texts))), SUMMARY_LENGTH)


def missing_arguments(request: Request) -> FailwellError | None:
    """The failure of a step that was sent from an outline, and so must not run."""
    if outline.WITHHELD not in (request.get("kwargs") or ()):
        return None
    return FailwellError(
        "The step was not run. It had to be sent from the journal, which does not hold its "
        "arguments: they are those of a task with resumable=False, or over "
        "failwell_max_message_bytes."
    )


def why_not_to_keep(context: AppContext, request: Request, size: int) -> str | None:
    if tasks := context.unsaved_tasks:
        if outline.is_for(request, tasks):
            return "the task has resumable=False"
        if outline.arguments_for(tasks, dict(request)):
            return "it carries the arguments of another task, which has resumable=False"
    if size > (limit := context.settings.max_message_bytes):
        return f"it is over failwell_max_message_bytes ({limit:,} bytes)"
    if missing_arguments(request):
        return "it came without its arguments"
    return None


def _may_name(message: Message, tasks: set[str]) -> bool:
    """Spares most messages a search for the signatures of these tasks."""
    if not tasks:
        return False
    if message.headers.get("task") in tasks or not message.body.startswith(b"[["):
        return True
    return any(not name.isascii() or name.encode() in message.body for name in tasks)


def message_to_keep(context: AppContext, message: Message, request: Request) -> tuple[bytes, Row]:
    """The message or its outline, and what the step's row must say about that."""
    if outline.UNSAVED.encode() in message.body:
        # Not in place: other threads are reading it.
        context.unsaved_tasks = context.unsaved_tasks | outline.marked_tasks(dict(request))
    if _may_name(message, context.unsaved_tasks):
        # From its bytes, since a task may have changed its arguments in place.
        request = message.request({message.content_type})
    elif len(message.body) <= context.settings.max_message_bytes and not missing_arguments(request):
        return message.pack(), {}
    why = why_not_to_keep(context, request, len(message.body))
    if why is None:
        return message.pack(), {}
    tasks, limit = context.unsaved_tasks, context.settings.max_message_bytes
    private = partial(outline.holds_arguments_for, tasks)
    embed = {name: request.get(name) for name in EMBEDDED}
    rest = outline.without(embed, private, private)
    call = request.get("args") or (), request.get("kwargs") or {}
    if request["task"] == canvas.UNLOCK:
        call = outline.without(call, private, private)  # It cannot end its chord without them.
    elif private(request):
        call = (), {}
    if len(message.body) > limit:
        call = (), {}
    later = [embed[name] for name in ("callbacks", "chain", "chord")]
    complete = request["task"] != canvas.UNLOCK and not outline.arguments_for(tasks, later)
    saved = outline.outline(message, *call, rest)
    if len(saved.body) > limit:
        rest = outline.without(embed, lambda call: bool(outline.own_arguments(call)), private)
        saved, complete = outline.outline(message, *call, rest), False
    note = f"Its message was not saved, so it cannot be run again: {why}."
    return saved.pack(), {"unsaved": "own" if complete else "all", "notes": [note]}


def ending_to_keep(redactor: Redactor, ending: dict[str, Any]) -> bytes:
    """Code will get its error, so a part with unsaved arguments is left out and not masked."""
    error, kept = ending["error"], dict(ending)
    if redactor.finds_withheld(dump(error)):
        kept["error"] = {name: error[name] for name in ("exc_type", "exc_module")}
        kept["error"] |= {"exc_message": (), EXTRA: {}}
    if redactor.finds_withheld(ending["traceback"] or ""):
        kept["traceback"] = None
    return dump(kept).encode()


def add_plan(
    context: AppContext, claim: Claim, request: Request, message: Message
) -> list[tuple[str, str]]:
    """Adds what follows the step to its claim. Returns the chords that this covers."""
    step_id, task = str(request["id"]), request["task"]
    ids, tasks = {step_id}, {task}
    _add_handlers(context, claim, request, message)

    def record(name: str, walk: Walk, first: list[Node]) -> list[canvas.ChordSlot]:
        in_chords = [leaf for leaf in walk.leaves if leaf.chord_slot]
        ends = [
            Node(canvas.join_id(leaf.chord_slot.group), None, [leaf.id])
            for leaf in in_chords
            if leaf.chord_slot
        ]
        if walk.nodes:
            plan = {"by": claim.step_key, "nodes": [*first, *walk.nodes, *ends]}
            claim.fields[records.PLAN + name] = dump(plan)
        ids.update(walk.ids)
        for leaf in walk.leaves:
            tasks.add(leaf.task)
            _add_handlers(context, claim, leaf.options, message)
        return canvas.joins([leaf.chord_slot for leaf in in_chords])

    chord_slots = record(
        claim.step_key, canvas.following(step_id, request), [Node(step_id, task, ())]
    )
    if own := canvas.chord_slot_of(request.get("group"), None, request.get("chord")):
        chord_slots.append(own)
    elif request.get("group"):
        ids.add(str(request["group"]))
    covered = []
    while chord_slots:
        group, _, body = chord_slots.pop()
        if (claim.run, group) not in context.planned:
            covered.append((claim.run, group))
            ids.add(group)
            join = Node(canvas.join_id(group), None, ())
            chord_slots += record(digest(group), canvas.body_of(group, body), [join])
    claim.ids = [key(one) for one in ids]
    claim.tags = [key(TASK + name) for name in tasks if name != canvas.UNLOCK]
    return covered


def _add_handlers(context: AppContext, claim: Claim, holder: Request, message: Message) -> None:
    for name, signature, when in marks.handlers(holder, message.headers):
        private = partial(outline.holds_arguments_for, context.unsaved_tasks)
        kept = outline.without(signature, private, private) if context.unsaved_tasks else signature
        packed = base64.b64encode(pack_value(kept, message.serializer)).decode()
        claim.fields[records.HANDLER + name] = dump({"when": when, "signature": packed})
        claim.finish_by = max(claim.finish_by, records.FINISH)
