"""What a publisher leaves in the journal as it begins, in case it dies before it is done."""

from collections.abc import Mapping

from kombu import serialization

from failwell.context import AppContext
from failwell.core import canvas, marks
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import Leaf, Sig
from failwell.core.message import Message
from failwell.core.ticket import digest
from failwell.engine import saving
from failwell.engine.sending import Outgoing


def width(signature: Sig) -> int | None:
    """How many steps sending it starts. ``None`` if only running a generator would tell."""
    kind, kwargs = signature.get("subtask_type"), signature.get("kwargs") or {}
    if kind not in canvas.COMPOSITE:
        return None if kind else 1
    parts = kwargs.get("header", kwargs.get("tasks", ()))
    parts = [parts] if isinstance(parts, Mapping) else parts
    if type(parts) not in (list, tuple):
        return None
    total = 0
    for part in parts:
        if (own := width(part)) is None or (own and kind == "chain"):
            return own
        total += own
    return total or (width(kwargs["body"]) if kwargs.get("body") else 0)


def draw_up(
    context: AppContext, workflow: Sig, first: Outgoing, record: AttemptRecord
) -> tuple[AttemptRecord, bytes, list[str]]:
    """The record and the message of the publisher's step, and the ids that find its run.

    The message's arguments name the steps that somebody may wait for. Its errbacks are the chord's.
    """
    record = changed(record, width=width(workflow) or 0)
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
    elif record.width:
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
