"""A message less the arguments that the journal must not hold. It is enough to end a workflow."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kombu import serialization

from failwell.core import canvas
from failwell.core.canvas import Sig
from failwell.core.message import EMBEDDED, Message

#: The one argument of a step whose own were left out. A worker fails such a step without running
#: it; and to one that does not know the mark, it is an argument that the task does not take.
WITHHELD = "failwell_arguments_were_not_saved"

#: In a signature's options: its task has ``resumable=False``. A worker that runs an earlier step
#: may not have imported that task.
UNSAVED = "failwell_unsaved"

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


def without(value: Any, withhold: Callable[[Sig], bool], errbacks: Callable[[Sig], bool]) -> Any:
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
    *_, body = serialization.dumps((args, kwargs, embed), message.serializer)
    # Celery also passes these options on as properties.
    properties = {name: one for name, one in message.properties.items() if name not in _DERIVED}
    data = body.encode() if isinstance(body, str) else body
    return replace(message, headers=headers, properties=properties, body=data)
