"""``on_end``, ``allow_failure`` and ``undoable``: marks that ride in a signature's options."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from celery import Task
from celery.canvas import Signature, maybe_signature

from failwell.core import canvas
from failwell.core.states import names_in, run_state
from failwell.core.ticket import fresh

ON_END = "failwell_on_end"
ALLOW = "failwell_allow"
#: The signatures that undo a step, innermost first.
UNDO = "failwell_undo"
#: In a message: what earlier steps could not tell the journal of their failures.
NOTES = "failwell_notes"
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


def undoable(signature: Workflow, undo: Signature | Task) -> Workflow:
    """A copy of a signature that ``roll_back`` undoes by sending ``undo`` with its result.

    A chain or chord counts as one step. In a group, each member is undone on its own.
    """
    copy = copy_of(_checked(signature, "undoable"))
    call = undo.s() if hasattr(undo, "s") else _checked(undo, "undoable's undo")
    if call.subtask_type in canvas.COMPOSITE:
        raise TypeError("undo must be a single task. For several steps, let it replace itself.")
    if copy.app.conf.task_protocol == 1:
        raise ValueError("undoable needs task_protocol 2, since protocol 1 would lose its undo.")
    if needs_arguments_for(_unsaved_tasks(call), call):
        raise ValueError(
            "undoable keeps its undo's arguments in the journal, which holds none of a task with "
            "resumable=False. Let the undo be resumable."
        )
    return _each_undone_by(copy, canvas.plain_copy(call))  # type: ignore[no-any-return]


def _each_undone_by(signature: Signature, undo: canvas.Sig) -> Signature:
    if signature.subtask_type != "group":
        return undone_by(signature, [undo])
    signature.tasks = [_each_undone_by(member, undo) for member in signature.tasks]
    return signature


def undone_by(copy: Signature, outer: list[canvas.Sig]) -> Signature:
    """Marks the step whose result is that of the whole. It changes what it is given."""
    steps = [one for one in canvas.nested(copy) if one.get("subtask_type") not in canvas.COMPOSITE]
    if ((kind := copy.subtask_type) == "chord" and copy.body is None) or (
        kind == "chain" and not steps
    ):
        raise ValueError("undoable got an empty workflow, or a chord with no body.")
    last: Signature = copy
    while last is not None and last.subtask_type in ("chain", "chord"):
        last = last.body if last.subtask_type == "chord" else (last.tasks or [None])[-1]
    allowed = scopes(steps[-1]["options"]) if steps else []
    ids = [{scope.id for scope in scopes(step["options"])} for step in steps]
    everywhere = {scope.id for scope in allowed}.intersection(*ids)
    # A group has no last step; and one that may fail alone would leave the others not undone.
    if not steps or last is not steps[-1] or len(everywhere) < len(allowed):
        end = copy.app.signature("celery.accumulate", kwargs={"index": 0})
        if around := [list(one._replace(first=False)) for one in allowed if one.id in everywhere]:
            end.options[ALLOW] = around
        return copy | end.set(**{UNDO: outer})
    _refuse_chunks(last)
    last["options"][UNDO] = [*last["options"].get(UNDO, ()), *outer]
    return copy


def undos(request: Mapping[str, Any]) -> list[canvas.Sig]:
    """Those of a step. Any process may send one, so each takes along where it came from."""
    found: list[Any] = canvas.plain_copy(request.get(UNDO) or ())
    for undo in found:
        undo["options"] |= {"parent_id": request["id"], "root_id": request.get("root_id")}
        _give_tenant(undo, request)
    return found


def needs_arguments_for(tasks: Container[str], undo: canvas.Sig) -> bool:
    if undo["task"] in tasks and not undo.get("immutable"):
        return True
    return any(
        one["task"] in tasks and (one["args"] or one["kwargs"]) for one in canvas.parts(undo)
    )


def _unsaved_tasks(signature: Signature) -> Container[str]:
    return getattr(getattr(signature.app, "failwell_context", None), "unsaved_tasks", ())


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
    unsaved = _unsaved_tasks(signature)
    for call in canvas.parts(signature):
        if call["task"] in unsaved and (call["args"] or call["kwargs"]):
            raise ValueError(
                "on_end keeps its handler in the journal, which holds no arguments of a task with "
                "resumable=False. Give the handler no arguments of its own, or let it be resumable."
            )
    names = names_in(when) if isinstance(when, str) else when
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
        _give_tenant(own, headers)
        yield name, own, when


def _give_tenant(signature: canvas.Sig, headers: Mapping[str, Any]) -> None:
    for part in canvas.parts(signature) if SCHEMA in headers else ():
        if part.get("subtask_type") not in canvas.COMPOSITE:
            options = part["options"]
            options["headers"] = {SCHEMA: headers[SCHEMA], **(options.get("headers") or {})}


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
