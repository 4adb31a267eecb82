"""Puts corrected arguments into the messages that a resume will send.

A step that went wrong has a message of its own. A later step is a signature inside those messages,
and may be in several. Either way the correction travels as any argument does, so every worker
honours it, and so does the next resume.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

from celery.utils.saferepr import saferepr

from failwell.context import AppContext
from failwell.core import canvas, outline, records
from failwell.core.redaction.redact import MASK, shorten
from failwell.core.report.run import Step
from failwell.core.report.verdict import causes_of
from failwell.core.ticket import Ticket
from failwell.engine import saving
from failwell.engine.resume.calls import RESULT, Call
from failwell.engine.resume.typed import Typed

#: By a step's id or its task's name. Under ``None``: for each step that went wrong and takes it.
Arguments = Mapping[Any, Mapping[str, object]]
Values = dict[str, object]

_STALE = "corrected from "


class Refusal(Exception):
    """Its text follows "cannot be resumed:"."""


def steps_named(reference: object, steps: Sequence[Step]) -> list[Step]:
    text = str(getattr(reference, "id", reference)).strip().lower()
    by_id = [step for step in steps if step.id.lower() == text]
    return by_id or [step for step in steps if f".{step.task.lower()}".endswith(f".{text}")]


class Corrections:
    def __init__(
        self,
        context: AppContext,
        saved: Mapping[str, bytes],
        again: Mapping[str, Step],
        later: Sequence[Step],
    ) -> None:
        """``saved`` has the messages that go, and ``again`` the steps that run, by step key."""
        self._context, self._again, self._later = context, list(again.values()), later
        self._keys = {step.id: step_key for step_key, step in again.items()}
        self._messages = {key: context.payloads.decode_message(one) for key, one in saved.items()}
        self._bodies = {key: one.parts(context.accept) for key, one in self._messages.items()}
        self._changed: set[str] = set()

    def make(self, arguments: Arguments, cause: str | None) -> tuple[dict[str, bytes], str]:
        """The blobs that change, and how, redacted. ``cause`` narrows down the unnamed steps."""
        told = []
        for step, values in self._by_step(arguments, cause):
            try:
                correct = self._correct_own if step.id in self._keys else self._correct_later
                told.append(f"{step.task}[{step.id}] {correct(step, values)}")
            except ValueError as problem:
                raise Refusal(f"its step {step.task}[{step.id}] {problem}.") from None
        blobs = {records.MESSAGE + step_key: self._encoded(step_key) for step_key in self._changed}
        return blobs, "; ".join(told)

    def _by_step(self, arguments: Arguments, cause: str | None) -> list[tuple[Step, Values]]:
        if not (
            isinstance(arguments, Mapping)
            and all(isinstance(values, Mapping) for values in arguments.values())
        ):
            raise Refusal("arguments must have the form {step_id: {name: value}}.")
        steps = [*self._again, *self._later]
        found: dict[str, Values] = {step.id: {} for step in steps}
        for name, value in arguments.get(None, {}).items():
            for step in self._taking(name, cause):
                found[step.id][name] = value
        for reference in (one for one in arguments if one is not None):
            if not (named := steps_named(reference, steps)):
                choices = ", ".join(f"{step.task}[{step.id}]" for step in steps[:5]) or "none"
                raise Refusal(
                    f"{shorten(str(getattr(reference, 'id', reference)), 80)} is no step that this "
                    f"resume runs, so its arguments cannot be corrected. Those are: {choices}."
                )
            for step in named:
                found[step.id].update(arguments[reference])
        return [(step, found[step.id]) for step in steps if found[step.id]]

    def _taking(self, name: str, cause: str | None) -> list[Step]:
        own = [step for step in self._again if any(one["id"] == cause for one in causes_of(step))]
        steps = own or self._again
        if not steps:
            raise Refusal(
                f"no step that went wrong runs again, so name the step that takes {name}."
            )
        if taking := [step for step in steps if name in self._own_call(step).names]:
            return taking
        return steps[:1]  # It refuses the name, and says which it takes.

    def _own_call(self, step: Step) -> Call:
        args, kwargs, _ = self._bodies[self._keys[step.id]]
        return Call(self._context.task(step.task), args, kwargs)

    def _set(self, step: Step, call: Call, values: Values) -> None:
        for name, value in values.items():
            if name not in call.names:
                known = f"It takes: {', '.join(call.names) or 'nothing'}"
                if self._context.task(step.task) is None:
                    known = "Import its task in this process, to name what was passed by position"
                raise ValueError(f"has no parameter {shorten(repr(name), 80)}. {known}")
            try:
                meant = value.as_a(call.type_of(name)) if isinstance(value, Typed) else value
            except ValueError as kind:
                raise ValueError(
                    f"takes {name} as {kind}, and the text given is none. For another type, write "
                    f"{name}:=JSON"
                ) from None
            call.set(name, meant)

    def _correct_own(self, step: Step, values: Values) -> str:
        context, step_key = self._context, self._keys[step.id]
        message, old, new = self._messages[step_key], self._own_call(step), self._own_call(step)
        self._set(step, new, values)
        self._bodies[step_key][:2] = new.args, new.kwargs
        self._changed.add(step_key)

        def request(call: Call) -> canvas.Request:
            """Each with its own headers, or the new values would seem to be masked."""
            sent = message if call is old else self._messages[step_key]
            return sent.bare_request() | {"args": call.args, "kwargs": call.kwargs}

        # With a ticket, since a resent message has one: a header that is missing is then a mask.
        ticket, headers = Ticket("", step_key), dict(message.headers)
        masks = saving.own_reprs(context, request(old), ticket)
        for header in {"argsrepr" if new.by_position(name) else "kwargsrepr" for name in values}:
            headers[header] = self._repr(header, new, masks.get(header))
        self._messages[step_key] = replace(message, headers=headers)
        task = context.task(step.task)
        redactors = [saving.redactor_for(context, task, request(one), ticket) for one in (old, new)]

        def shown(call: Call, name: str) -> str:
            if (value := call.get(name)) is Parameter.empty:
                return "not passed"
            if ("argsrepr" if call.by_position(name) else "kwargsrepr") in masks:
                return MASK
            text = redactors[call is new].summary([(name, value)]).removeprefix(f"{name}=")
            return redactors[0].scrub(redactors[1].scrub(text))

        return ", ".join(f"{name} from {shown(old, name)} to {shown(new, name)}" for name in values)

    def _repr(self, header: str, call: Call, mask: str | None) -> str:
        """Celery's own text would undo a mask, and the mask alone may show an old value."""
        if mask is not None:
            return mask and _STALE + mask.removeprefix(_STALE)
        value = tuple(call.args) if header == "argsrepr" else call.kwargs
        limit = getattr(self._context.app.amqp, f"{header}_maxsize")
        return str(saferepr(value, limit, self._context.app.conf.get("task_repr_maxlevels", 3)))

    def _correct_later(self, step: Step, values: Values) -> str:
        """Shows no values: whether its sender will mask them is not known yet."""
        context = self._context
        found = [(key, *one) for key, body in self._bodies.items() for one in _find(step, body)]
        if not found:
            raise ValueError("is in no saved message, so it can be corrected only if it fails")
        for step_key, signature, wrapped in found:
            options, immutable = signature["options"], signature.get("immutable")
            if step.task in context.unsaved_tasks or outline.UNSAVED in options:
                raise ValueError("has resumable=False, so the journal must not hold its arguments")
            if wrapped and not immutable:
                raise ValueError(
                    "gets arguments from the group, chain or chord around it, so it can be "
                    "corrected only if it fails"
                )
            args = [*([] if immutable else [RESULT]), *(signature.get("args") or ())]
            call = Call(context.task(step.task), args, signature.get("kwargs") or {})
            self._set(step, call, values)
            takes_result = bool(call.args) and call.args[0] is RESULT
            signature["args"], signature["kwargs"] = call.args[takes_result:], call.kwargs
            signature["immutable"] = not takes_result
            for header in {"argsrepr" if call.by_position(one) else "kwargsrepr" for one in values}:
                if options.get(header):
                    options[header] = self._repr(header, call, options[header])
            self._changed.add(step_key)
        return ", ".join(values)

    def _encoded(self, step_key: str) -> bytes:
        context = self._context
        try:
            message = self._messages[step_key].with_parts(self._bodies[step_key])
            request = message.request(context.accept)
        except Exception as error:
            raise Refusal(f"the serializer cannot carry a corrected value ({error}).") from None
        if len(message.body) > context.settings.max_message_bytes:
            raise Refusal("a corrected message would be over failwell_max_message_bytes.")
        if outline.arguments_for(context.unsaved_tasks, request):
            raise Refusal("a corrected value holds the arguments of a task with resumable=False.")
        return context.payloads.encode_message(message)


def _find(step: Step, body: object) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each signature of a step, and whether a canvas around it changes what it is passed."""
    left, seen = [(body, False)], set()
    while left:
        one, wrapped = left.pop()
        if not isinstance(one, dict | list | tuple) or id(one) in seen:
            continue
        seen.add(id(one))
        if not isinstance(one, dict):
            left += ((item, wrapped) for item in one)
            continue
        if one.get("subtask_type") in canvas.COMPOSITE:
            wrapped = wrapped or bool(one.get("immutable")) or _passes_its_own(one)
        elif one.get("task") == step.task and isinstance(one.get("options"), dict):
            if str(one["options"].get("task_id")) == step.id:
                yield one, wrapped
        left += ((item, wrapped and name != "options") for name, item in dict.items(one))


def _passes_its_own(composite: canvas.Sig) -> bool:
    def is_empty(value: object) -> bool:
        """A chord puts its keywords one level deeper each time that it is read."""
        return isinstance(value, dict) and all(k == "kwargs" and is_empty(value[k]) for k in value)

    return bool(composite.get("args")) or not all(map(is_empty, outline.own_arguments(composite)))
