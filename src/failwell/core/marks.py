"""``on_end`` and ``allow_failure``: marks that ride in a signature's options."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from celery import Task
from celery.canvas import Signature, maybe_signature

from failwell.core import canvas
from failwell.core.states import run_state
from failwell.core.ticket import fresh

ON_END = "failwell_on_end"
ALLOW = "failwell_allow"
#: The header in which tenant-schemas-celery names a task's schema.
SCHEMA = "_schema_name"
_CHUNKS = "celery.chunks"

Workflow = TypeVar("Workflow")


class Scope(NamedTuple):
    """A step's place inside one ``allow_failure``."""

    id: str
    default: object
    #: Whether the scope begins with this step.
    first: bool


def scopes(options: Mapping[str, Any]) -> list[Scope]:
    """The scopes in a request or in a signature's options, innermost first."""
    return [Scope(*scope) for scope in options.get(ALLOW) or ()]


def carry_over(body: Mapping[str, Any], embed: dict[str, Any]) -> None:
    """Of a body in protocol 1, a worker keeps only the fields that Celery knows."""
    embed.update({mark: body[mark] for mark in (ON_END, ALLOW) if mark in body})


def scope_to_skip(own: list[Scope], tripped: Container[str]) -> Scope | None:
    """The outermost of a step's scopes in which an earlier step has failed."""
    return next((scope for scope in own[::-1] if not scope.first and scope.id in tripped), None)


def is_due(when: Container[object] | None, state: object) -> bool:
    """Whether an ``on_end`` handler is for a run that has ended in this state."""
    return not when or state in when


def allow_failure(signature: Workflow, default: object = None) -> Workflow:
    """A copy of a signature whose failure, stop or loss gives ``default`` and goes on.

    A chain or chord counts as one step. In a group, each member is allowed to fail on its own.
    """
    copy = copy_of(_checked(signature, "allow_failure"))
    for part in canvas.members(copy) if copy.subtask_type == "group" else [copy]:
        _allow(part, Scope(fresh(4), default, first=True))
    return copy  # type: ignore[no-any-return]


def within(signature: Signature, outer: list[Scope]) -> Signature:
    """A copy of a replacement that is inside the same scopes as the step that it replaces."""
    copy = copy_of(signature)
    for scope in outer:
        _allow(copy, scope)
    return copy


def _allow(signature: Signature, scope: Scope) -> None:
    _refuse_chunks(signature)
    later = scope._replace(first=False)
    kind = signature.get("subtask_type")
    if kind not in canvas.COMPOSITE:
        signature["options"][ALLOW] = [*signature["options"].get(ALLOW, ()), list(scope)]
        return
    for index, part in enumerate(canvas.members(signature)):
        _allow(part, later if kind == "chain" and index else scope)
    if kind == "chord" and signature["kwargs"].get("body"):
        _allow(signature["kwargs"]["body"], later)


def copy_of(signature: Signature) -> Signature:
    """``clone`` shares a group's members, which may also be part of other workflows."""
    copy = maybe_signature(signature, app=getattr(signature, "_app", None)).clone()
    kind = signature.get("subtask_type")
    if kind in canvas.COMPOSITE:
        copy["kwargs"] = dict(copy["kwargs"])
        copy.tasks = [copy_of(part) for part in canvas.members(copy)]
    if kind == "chord" and copy.body is not None:
        copy.body = copy_of(copy.body)
    return copy


def on_end(
    workflow: Workflow, handler: Signature | Task, when: str | Iterable[str] | None = None
) -> Workflow:
    """Sends ``handler`` once each time the workflow's run ends. Returns the workflow.

    The handler's first argument is a dict: ``id``, ``state``, ``cause`` and ``counts``.
    ``when`` names the run states that it is for; by default all.
    """
    root = _checked(workflow, "on_end")
    signature = handler.s() if hasattr(handler, "s") else _checked(handler, "on_end's handler")
    unsaved = getattr(getattr(signature.app, "failwell_context", None), "unsaved_tasks", ())
    for call in canvas.parts(signature):
        if call["task"] in unsaved and (call["args"] or call["kwargs"]):
            raise ValueError(
                "on_end keeps its handler in the journal, which holds no arguments of a task with "
                "resumable=False. Give the handler no arguments of its own, or let it be resumable."
            )
    names = when.replace(",", " ").split() if isinstance(when, str) else when
    states = None if names is None else [run_state(name) for name in names]
    if states is not None and (not states or "running" in states):
        raise ValueError("on_end's when= must name states that a run ends in, such as 'failed'.")
    options = _first_step(root)["options"]
    options[ON_END] = [*options.get(ON_END, ()), [fresh(4), dict(signature), states]]
    return root  # type: ignore[no-any-return]


def handlers(
    options: Mapping[str, Any], headers: Mapping[str, Any]
) -> Iterator[tuple[str, canvas.Sig, list[str] | None]]:
    """The name, signature and states of each ``on_end`` in a request or a signature's options.

    Any process may send one, so each takes along the tenant of the message with these headers.
    """
    for name, signature, when in options.get(ON_END) or ():
        own = canvas.plain_copy(signature) if SCHEMA in headers else signature
        for part in canvas.parts(own) if SCHEMA in headers else ():
            if part.get("subtask_type") not in canvas.COMPOSITE:
                options = part["options"]
                options["headers"] = {SCHEMA: headers[SCHEMA], **(options.get("headers") or {})}
        yield name, own, when


def _first_step(signature: Signature) -> Signature:
    """Every way of composing and sending a canvas keeps a step's own options."""
    _refuse_chunks(signature)
    if signature.get("subtask_type") not in canvas.COMPOSITE:
        return signature
    parts = canvas.members(signature)
    for index, part in enumerate(parts):
        if any(not inner.get("subtask_type") for inner in canvas.parts(part)):
            parts[index] = maybe_signature(part, app=signature._app).clone()
            signature["kwargs"] = dict(signature["kwargs"])
            signature.tasks = parts
            return _first_step(parts[index])
    if signature["kwargs"].get("body"):
        signature.body = signature.body.clone()
        return _first_step(signature.body)
    raise ValueError("on_end got an empty workflow, which never runs and so never ends.")


def _refuse_chunks(signature: Signature) -> None:
    if signature.get("task") == _CHUNKS:
        raise TypeError("Inside a larger workflow, write task.chunks(...).group() for the chunks.")


def _checked(signature: object, name: str) -> Signature:
    if not isinstance(signature, Signature):
        raise TypeError(
            f"{name} needs a signature, such as task.s() or a chain, not "
            f"{type(signature).__name__}."
        )
    # Sending one drops its options, as it turns into this group.
    return signature.group() if signature.task == _CHUNKS else signature
