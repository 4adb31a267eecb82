"""What a publisher leaves in the journal as it begins, in case it dies before it is done."""

from collections.abc import Generator, Iterator, Mapping

from kombu import serialization

from failwell.adapters import canvases
from failwell.adapters.brokers.recording import queue_for
from failwell.context import AppContext
from failwell.core import canvas, marks
from failwell.core.attempts import AttemptRecord, changed, dump
from failwell.core.canvas import Leaf, Request, Sig
from failwell.core.message import Message
from failwell.core.ticket import digest
from failwell.engine import saving
from failwell.engine.sending import Outgoing

#: The options that choose a queue; and those with which a message may wait somewhere else.
_ROUTING = ("queue", "exchange", "routing_key")
_DETOURS = ("countdown", "eta", "header_delay", "router", "producer", "connection")
_TELLING = frozenset(_ROUTING + _DETOURS)

_Route = tuple[str, tuple[tuple[str, object], ...]]
_UNKNOWN: _Route = ("", ())


def census(context: AppContext, workflow: Sig, options: Request) -> Iterator[str]:
    """Gives the field ``MEMBERS``, and before that "" for as long as a generator has more.

    Celery looks ahead, so a generator has run out before the last of its members is sent.
    """
    routes: dict[_Route, None] = {}
    width = yield from _count(workflow, _telling(options), routes)
    queues = {_queue(context, task, dict(given)) for task, given in routes}
    yield dump({"width": width, "queues": [] if "" in queues else sorted(queues)})


def _telling(options: Request) -> dict[str, object]:
    return {name: options[name] for name in _TELLING & options.keys() if options[name]}


def _count(
    signature: Sig, outer: dict[str, object], routes: dict[_Route, None]
) -> Generator[str, None, int]:
    """Returns how many steps sending it starts, and notes how each is routed."""
    kind, kwargs = signature.get("subtask_type"), signature.get("kwargs") or {}
    options = _telling(signature.get("options") or {}) | outer
    if kind not in canvas.COMPOSITE:
        while kind not in (None, "xmap", "xstarmap"):  # ``chunks`` is split only as it is sent.
            yield ""
        plain = options.keys().isdisjoint(_DETOURS)
        routes[(signature["task"], tuple(options.items())) if plain else _UNKNOWN] = None
        return 1
    parts = kwargs.get("header", kwargs.get("tasks", ()))
    parts = [parts] if isinstance(parts, Mapping) else parts
    while not canvases.is_known(parts):
        yield ""
    total = 0
    for part in parts:
        total += yield from _count(part, options, routes)
        if total and kind == "chain":
            break
    if not total and kwargs.get("body"):
        routes[_UNKNOWN] = None  # Which options reach that body differs by version.
        return (yield from _count(kwargs["body"], {}, routes))
    return total


def _queue(context: AppContext, name: str, options: dict[str, object]) -> str:
    task = context.task(name)
    if not name or (task is not None and not hasattr(task, "failwell_base")):
        return ""  # No worker tells the journal of a task with its own Strategy.
    own = _telling({option: getattr(task, option, None) for option in _ROUTING})
    return queue_for(context.app, name, own | options)


def draw_up(
    context: AppContext, workflow: Sig, first: Outgoing, record: AttemptRecord, counted: bool
) -> tuple[AttemptRecord, bytes, list[str]]:
    """The record and the message of the publisher's step, and the ids that find its run.

    The message's arguments name the steps that somebody may wait for. Its errbacks are the chord's.
    """
    leaves: list[Leaf] = []
    errbacks: list[Sig] = []
    ids = [str(group)] if (group := first.headers.get("group")) else []
    if workflow.get("subtask_type") == "chord":
        own = canvas.chord_slot_of(group, None, first.embed.get("chord"))
        if first.task == canvas.UNLOCK:
            own = canvas.chord_slot_of(first.call["args"][0], None, first.call["args"][1])
        for slot, body in canvas.chords_around(canvas.following(first.id, first.embed), own):
            leaves, errbacks = body.leaves, canvas.errbacks_of(slot.body)
            record = changed(record, join=digest(slot.group))  # The last is the outermost.
        ids += [leaf.id for leaf in leaves]
    elif counted:
        leaves = canvas.body_of("", workflow).leaves  # Only those that were frozen have ids.
    if not leaves:
        return record, b"", ids
    headers = {"id": leaves[0].id, "task": record.task}
    headers |= {name: first.headers[name] for name in [marks.SCHEMA] if name in first.headers}
    args = [[leaf.id, leaf.task] for leaf in leaves]
    embed = {"errbacks": canvas.plain_copy(errbacks)}
    content = serialization.dumps((args, {}, embed), context.app.conf.task_serializer)
    request = {**headers, "args": args, "kwargs": {}, **embed}
    message = Message.of(headers, {}, {}, content)
    return record, saving.keep_message(context, message, request, record)[0], ids
