"""What the journal is told about a step as it starts: its arguments, plan and message."""

import inspect
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from celery import Task

from failwell.context import AppContext
from failwell.core import canvas, marks, outline, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import Node, Request, Walk
from failwell.core.exceptions import EXTRA
from failwell.core.message import EMBEDDED, Message
from failwell.core.payloads import SavedEnding
from failwell.core.records import dump
from failwell.core.redaction import reprs
from failwell.core.redaction.redact import MASK, SUMMARY_LENGTH, Parameters, Redactor, shorten
from failwell.core.ticket import Ticket, digest
from failwell.engine.partial import carried
from failwell.engine.stalls.declared import is_resumable
from failwell.errors import FailwellError
from failwell.store.interface import TASK, Claim, key


@lru_cache(maxsize=4096)
def _parameters(task: Task) -> Parameters:
    try:
        found = inspect.signature(task.run).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return Parameters()
    fixed = [one for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    rest = next((one.name for one in found if one.kind is one.VAR_POSITIONAL), None)
    required = sum(one.default is one.empty for one in fixed)
    return Parameters(tuple(one.name for one in fixed), rest, required)


def _named(
    context: AppContext, task: Task, args: Sequence[object], kwargs: Mapping[str, Any]
) -> list[tuple[str, object]]:
    name = getattr(task, "name", None)
    if name in ("celery.map", "celery.starmap") and "it" in kwargs:
        inner = _parameters(context.task((kwargs.get("task") or {}).get("task", "")))
        calls = [[item] if name == "celery.map" else item for item in kwargs["it"]]
        kwargs = {**kwargs, "it": [dict(inner.name(call, {})) for call in calls]}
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


def unsaved_tasks(context: AppContext, flags: str) -> Set[str]:
    """Those whose arguments the journal must not hold, in a run whose tickets have these flags."""
    return outline.EVERY_TASK if tickets.UNSAVED in flags else context.unsaved_tasks


def redactor_for(
    context: AppContext, task: Task, request: Request, ticket: Ticket | None = None
) -> Redactor:
    redactor = Redactor(context.settings.redact)
    redactor.learn(
        dict(_named(context, task, request.get("args") or (), request.get("kwargs") or {}))
    )
    for header, given in own_reprs(context, request, ticket).items():
        redactor.learn(request.get(header.removesuffix("repr")), shown=given or " ")
    call = {"task": getattr(task, "name", ""), "kwargs": {}, **request}
    tasks = unsaved_tasks(context, ticket.flags if ticket else "")
    redactor.withhold(outline.arguments_for(tasks, call))
    return redactor


def arguments(context: AppContext, task: Task, request: Request, ticket: Ticket) -> str:
    if request["task"] == canvas.UNLOCK:
        return ""
    args, kwargs = request.get("args") or (), request.get("kwargs") or {}
    if (tasks := unsaved_tasks(context, ticket.flags)) and outline.is_for(request, tasks):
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


def stamps(context: AppContext, task: Task, request: Request, ticket: Ticket) -> str:
    """For a step that has some. One may be a copy of a hidden argument."""
    if not isinstance(given := request["stamps"], Mapping) or request["task"] == canvas.UNLOCK:
        return ""
    redactor = redactor_for(context, task, request, ticket)
    return redactor.scrub(redactor.summary(list(given.items())))


def missing_arguments(request: Request) -> FailwellError | None:
    """The failure of a step that was sent from an outline, and so must not run."""
    if outline.WITHHELD not in (request.get("kwargs") or ()):
        return None
    return FailwellError(
        "The step was not run. It had to be sent from the journal, which does not hold its "
        "arguments: they are those of a task or a run with resumable=False, or over "
        "failwell_max_message_bytes."
    )


def why_not_to_keep(
    context: AppContext, request: Request, size: int, flags: str = ""
) -> str | None:
    if tickets.UNSAVED in flags:
        return "its run was started with resumable=False"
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


def _may_name(message: Message, tasks: Set[str]) -> bool:
    """Spares most messages a search for the signatures of these tasks."""
    if not tasks:
        return False
    if message.headers.get("task") in tasks or not message.body.startswith(b"[["):
        return True
    return any(not name.isascii() or name.encode() in message.body for name in tasks)


def keep_message(
    context: AppContext,
    message: Message,
    request: Request,
    record: AttemptRecord,
    as_sender: bool = False,
    flags: str = "",
) -> tuple[bytes, AttemptRecord]:
    """The message or its outline, and the attempt's record with what it must say about that."""
    encode = context.payloads.encode_message
    if outline.UNSAVED.encode() in message.body:
        context.add_unsaved_tasks(outline.marked_tasks(dict(request)))
    tasks, limit, why = unsaved_tasks(context, flags), context.settings.max_message_bytes, None
    by_name = as_sender and context.task(request["task"]) is None and outline.own_arguments(request)
    if by_name and request["task"] not in tasks and not is_resumable(context, request["task"]):
        tasks = tasks | {request["task"]}
        why = "its sender knew only the name of the task, which may have resumable=False"
    if _may_name(message, tasks):
        if record.unreadable:  # It must not be decoded, so nothing says what it holds.
            bare = replace(message, content_type="application/json", content_encoding="utf-8")
            note = "Its message was not saved: it may hold arguments that resumable=False covers."
            saved = outline.outline(bare, (), {}, {})
            return encode(saved), changed(record, unsaved="all", notes=[note])
        # From its bytes, since a task may have changed its arguments in place.
        request = message.request({message.content_type})
    elif len(message.body) <= limit and not missing_arguments(request):
        return encode(message), record
    why = why_not_to_keep(context, request, len(message.body), flags) or why
    if why is None:
        return encode(message), record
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
    return encode(saved), changed(record, unsaved="own" if complete else "all", notes=[note])


def ending_to_keep(redactor: Redactor, ending: SavedEnding) -> SavedEnding:
    """Code will get its error, so a part with unsaved arguments is left out and not masked."""
    error, kept = ending["error"], ending.copy()
    if redactor.finds_withheld(dump(error)):
        kept["error"] = {name: error[name] for name in ("exc_type", "exc_module")}
        kept["error"] |= {"exc_message": (), EXTRA: {}}
    if redactor.finds_withheld(ending["traceback"] or ""):
        kept["traceback"] = None
    return kept


@dataclass(frozen=True)
class Plan:
    """What follows a step, as a claim tells it."""

    fields: dict[str, str] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    finish_by: int = records.CLEAN
    blobs: dict[str, bytes] = field(default_factory=dict)


def plan_of(context: AppContext, ticket: Ticket, request: Request, message: Message) -> Plan:
    step_id, task = str(request["id"]), request["task"]
    ids, tasks = {step_id}, {task}
    unsaved = unsaved_tasks(context, ticket.flags)
    handlers = _handlers(context, request, message, unsaved)
    plans: dict[str, str] = {}

    def add(name: str, walk: Walk, first: Node) -> list[canvas.ChordSlot]:
        slots = [(leaf.id, leaf.chord_slot) for leaf in walk.leaves if leaf.chord_slot]
        ends = [Node(canvas.join_id(slot.group), None, [member]) for member, slot in slots]
        if walk.nodes:
            plan: dict[str, object] = {"by": ticket.step_key, "nodes": [first, *walk.nodes, *ends]}
            if first.task and (group := walk.leaves and walk.leaves[-1].options.get("group_id")):
                plan |= {} if group in walk.groups else {"member": True}
            if undoable := [one.id for one in walk.leaves if marks.UNDO in one.options]:
                plan["undoable"] = undoable
            plans[records.PLAN + name] = dump(plan)
        ids.update(walk.ids)
        for leaf in walk.leaves:
            tasks.add(leaf.task)
            handlers.update(_handlers(context, leaf.options, message, unsaved))
        return canvas.joins([slot for _, slot in slots])

    chords = add(ticket.step_key, canvas.following(step_id, request), Node(step_id, task, ()))
    if own := canvas.chord_slot_of(request.get("group"), None, request.get("chord")):
        chords.append(own)
    elif request.get("group"):
        ids.add(str(request["group"]))
    while chords:
        group, _, body = chords.pop()
        if (ticket.run, records.PLAN + digest(group)) not in context.planned:
            ids.add(group)
            join = Node(canvas.join_id(group), None, ())
            chords += add(digest(group), canvas.body_of(group, body), join)
    if schema := request.get(marks.SCHEMA):
        plans[records.TENANT] = dump({"schema": schema})
    tags = [key(TASK + name) for name in tasks if name != canvas.UNLOCK]
    blobs: dict[str, bytes] = {}
    if marks.NOTES in request:
        notes = carried.unpack(carried.in_message(request))
        plans, blobs = plans | notes.fields, notes.blobs
    finish_by = records.FINISH if handlers or marks.NOTES in request else records.CLEAN
    return Plan(plans | handlers, [key(one) for one in ids], tags, finish_by, blobs)


def note_planned(context: AppContext, claim: Claim) -> None:
    """Spares the other members of a chord the writing of its plan."""
    own = records.PLAN + claim.step_key
    for name in claim.fields:
        if name.startswith(records.PLAN) and name != own:
            if len(context.planned) > 1000:
                context.planned.clear()
            context.planned.add((claim.run, name))


def _handlers(
    context: AppContext, options: Request, message: Message, unsaved: Set[str]
) -> dict[str, str]:
    found = {}
    for name, signature, when in marks.handlers(options, message.headers):
        private = partial(outline.holds_arguments_for, unsaved)
        kept = outline.without(signature, private, private) if unsaved else signature
        serializer = message.serializer if message.content_type in context.accept else "json"
        packed = context.payloads.encode_handler(kept, serializer)
        found[records.HANDLER + name] = dump({"when": when, "signature": packed})
    return found
