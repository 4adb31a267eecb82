"""A message less the arguments that the journal must not hold. It is enough to end a workflow."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError

from failwell.core import canvas
from failwell.core.canvas import Sig
from failwell.core.marks import ALLOW, ON_END, UNDO
from failwell.core.message import EMBEDDED, Message

#: The one argument of a step whose own were left out. A worker fails such a step without running
#: it; and to one that does not know the mark, it is an argument that the task does not take.
WITHHELD = "failwell_arguments_were_not_saved"

#: In a signature's options: its task has ``resumable=False``. A worker that runs an earlier step
#: may not have imported that task.
UNSAVED = "failwell_unsaved"

#: Says in JSON what follows a message, for a worker that may not decode the message itself.
HEADER = "failwell_outline"
#: In bytes: the most that it takes, for RabbitMQ's sake; and the most for one call's arguments.
_HEADER_SIZE, _ARGUMENTS_SIZE = 32_000, 4_000
#: Any other serializer may encrypt, and then no argument goes into a header.
_IN_CLEAR = ("pickle", "msgpack", "yaml")
_JSON = "application/json"

#: They call another task, ``kwargs["task"]``, with each of ``kwargs["it"]``.
MAPS = ("celery.map", "celery.starmap", "celery.chunks")
#: What a sender makes from a call's arguments.
_DERIVED = ("argsrepr", "kwargsrepr", "shadow")
_PARTS = ("tasks", "header", "body")


class _EveryTask(frozenset[str]):
    def __contains__(self, task: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return True


#: The tasks whose arguments are left out in a run that was started with ``resumable=False``.
EVERY_TASK = _EveryTask()


def _is_call(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("task"), str) and "kwargs" in value


def _calls(value: object) -> Iterator[Sig]:
    """Every signature at any depth: tasks pass them around as arguments, too."""
    left, seen = [value], set()
    while left:
        one = left.pop()
        if isinstance(one, dict | list | tuple) and id(one) not in seen:
            seen.add(id(one))
            left += one.values() if isinstance(one, dict) else one
            if isinstance(one, dict) and _is_call(one):
                yield one


def marked_tasks(value: object) -> set[str]:
    return {call["task"] for call in _calls(value) if UNSAVED in (call.get("options") or ())}


def own_arguments(call: Sig) -> list[object]:
    """Those of a chain, group or chord are what it passes to its parts."""
    args, kwargs = list(call.get("args") or ()), call.get("kwargs") or {}
    if not isinstance(kwargs, Mapping):
        return [*args, kwargs]
    if call.get("subtask_type") in canvas.COMPOSITE:
        return args + [value for name, value in kwargs.items() if value and name not in _PARTS]
    if call.get("task") in MAPS:
        return [kwargs.get("it")]
    return args + [value for name, value in kwargs.items() if name != WITHHELD]


def is_for(call: Sig, tasks: Collection[str]) -> bool:
    """Whether a call's own arguments go to one of these tasks."""
    if call.get("subtask_type") in canvas.COMPOSITE or call.get("task") in MAPS:
        return any(inner["task"] in tasks for inner in _calls(call.get("kwargs")))
    return call.get("task") in tasks


def arguments_for(tasks: Collection[str], value: object) -> list[object]:
    """The arguments that a request, or anything in one, holds for these tasks."""
    calls = _calls(value) if tasks else ()
    return [one for call in calls if is_for(call, tasks) for one in own_arguments(call)]


def holds_arguments_for(tasks: Collection[str], call: Sig) -> bool:
    own = own_arguments(call)
    return bool(own) and (is_for(call, tasks) or bool(arguments_for(tasks, own)))


def without(value: Any, withhold: Callable[[Sig], object], errbacks: Callable[[Sig], bool]) -> Any:
    """A copy, with the steps that ``withhold`` picks marked and the errbacks picked left out.

    Most errbacks are called in place, where no worker would see a mark. A part with nothing to
    leave out stays the same object, so that it keeps its type.
    """
    if isinstance(value, list | tuple):
        items = [without(item, withhold, errbacks) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    if not isinstance(value, dict):
        return value
    fields = dict(value.items())
    if _is_call(value) and withhold(value):
        options = {k: v for k, v in (value.get("options") or {}).items() if k not in _DERIVED}
        fields |= {"args": (), "kwargs": {WITHHELD: True}, "options": options}
        if value.get("subtask_type") in canvas.COMPOSITE:
            parts = {name: part for name, part in value["kwargs"].items() if name in _PARTS}
            fields["kwargs"] = without(parts, lambda call: True, errbacks)
    copy = {}
    for name, item in fields.items():
        if name in ("errbacks", "link_error") and item:
            kept = [one for one in canvas.listed(item) if not (_is_call(one) and errbacks(one))]
            copy[name] = without(kept, errbacks, errbacks)
        else:
            copy[name] = without(item, withhold, errbacks)
    same = len(copy) == len(value) and all(copy[name] is one for name, one in value.items())
    return value if same else copy


def outline(message: Message, args: object, kwargs: object, request: canvas.Request) -> Message:
    """The message with these arguments, and with what follows it in ``request``."""
    embed = {name: request.get(name) for name in EMBEDDED}
    headers = message.headers | dict.fromkeys(_DERIVED, "")
    headers.pop(HEADER, None)
    *_, body = serialization.dumps((args, kwargs, embed), message.serializer)
    # Celery also passes these options on as properties.
    properties = {name: one for name, one in message.properties.items() if name not in _DERIVED}
    data = body.encode() if isinstance(body, str) else body
    return replace(message, headers=headers, properties=properties, body=data)


def _json(value: object, limit: int) -> str:
    with suppress(EncodeError):
        text: str = serialization.dumps(value, "json")[2]
        return text if len(text) <= limit else ""
    return ""


def header_for(embed: canvas.Request, serializer: str) -> dict[str, str]:
    """For a message with this chain, chord and errbacks. No default can go on from it."""

    def left_out(call: Sig) -> bool:
        own = own_arguments(call)
        return bool(own) and not (serializer in _IN_CLEAR and _json(own, _ARGUMENTS_SIZE))

    whole = {
        name: embed[name] for name in EMBEDDED if embed.get(name) and name not in (ALLOW, UNDO)
    }
    own = {name: whole[name] for name in ("errbacks", ON_END) if name in whole}
    # Less each time, until it fits.
    for part, withhold in ((whole, left_out), (whole, own_arguments), (own, left_out)):
        if part and (text := _json(without(part, withhold, left_out), _HEADER_SIZE)):
            return {HEADER: text}
    return {}


def request_of(message: Message, accept: Collection[str]) -> dict[str, Any]:
    """As much of a request as its headers tell. They may do only what a body in JSON could."""
    request = message.bare_request()
    if HEADER in request and _JSON in accept:
        with suppress(DecodeError, TypeError, KeyError):
            embed = serialization.loads(request[HEADER], _JSON, "utf-8")
            return request | {name: embed[name] for name in EMBEDDED if name in embed}
    return request
