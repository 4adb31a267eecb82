"""Saves what an undoable step's undos will need: their signatures, and its result."""

from contextlib import suppress

from celery.exceptions import Retry
from kombu.exceptions import EncodeError

from failwell.adapters import compat
from failwell.context import logger
from failwell.core import marks, outline, records
from failwell.core import ticket as tickets
from failwell.core.redaction.redact import one_line
from failwell.engine import finish, saving
from failwell.engine.containment import Contained
from failwell.engine.step.attempt import Attempt
from failwell.engine.undo.deciding import ENDINGS
from failwell.store.interface import Change


def returned(attempt: Attempt, value: object) -> None:
    """Before anything follows from it. The work is done, whatever becomes of the step."""
    if not (attempt.body.due or compat.pool_told_us_to_exit()):
        if blobs := _keep(attempt, value):
            attempt.update_run(Change(blobs=dict(blobs)))


def keep(attempt: Attempt) -> dict[str, bytes]:
    """For its close, which can wait in the spool, and may be another process's."""
    if attempt.deaths:
        attempt.note(interrupted=True)  # A retry would forget them.
    return _keep(attempt, attempt.body.value) if attempt.body.has_value else _keep(attempt)


def cut_off(attempt: Attempt) -> None:
    """Nothing else would tell: it counts as no crash, and a redelivery replaces its record."""
    if attempt.record.undo:
        name = records.CUT_OFF + attempt.delivery.ticket.step_key
        attempt.keep(name, attempt.context.payloads.encode_value(True, "json"))


def finished_late(attempt: Attempt) -> None:
    """A run that could not roll back by itself may have been waiting for this step."""
    ticket, context = attempt.delivery.ticket, attempt.context
    while (attempt.record.undo or tickets.ROLL_BACK in ticket.flags) and (
        run := attempt.load_run()
    ):
        if run.is_undoing:
            if attempt.record.undo and attempt.body.has_value:
                text = "Task %s[%s] has done its work, after run %s began to roll back. Check it."
                logger.error(text, *map(one_line, (attempt.name, attempt.id, ticket.run)))
            return
        if tickets.ROLL_BACK not in ticket.flags or run.head.state not in ("running", *ENDINGS):
            return
        # Also of a running one, so that an ending which has not seen this step's result fails.
        state = None if run.head.state == "running" else "running"
        if context.store.update(ticket.run, Change(state, due=context.lease // 3), run.version):
            finish.finish(context, context.store, ticket.run)
            return


def _keep(attempt: Attempt, *value: object) -> dict[str, bytes]:
    blobs = {}
    with Contained("save the undo of", attempt.name, attempt.id):
        blobs = _blobs(attempt, value)
    for name, blob in blobs.items():
        attempt.keep(name, blob)
    return blobs


def _blobs(attempt: Attempt, value: tuple[object, ...]) -> dict[str, bytes]:
    context, ticket, request = attempt.context, attempt.delivery.ticket, attempt.delivery.request
    undos = marks.undos(request)
    if not undos or attempt.record.redo or attempt.body.replaced or tickets.UNSAVED in ticket.flags:
        return {}
    encode, serializer = context.payloads.encode_value, attempt.delivery.message.serializer
    private = context.unsaved_tasks | outline.marked_tasks(undos)
    if any(
        marks.needs_arguments_for(private, one) or saving.missing_arguments(one) for one in undos
    ):
        return {}
    blobs = {records.UNDOS + ticket.step_key: encode(undos, serializer)}
    if value and not (attempt.outbox.retried or isinstance(value[0], Retry)):
        # An empty list says that there was a result, which could not be saved.
        blobs[name := records.UNDO_RESULT + ticket.key] = encode([], serializer)
        with suppress(EncodeError):
            wanted = not all(one.get("immutable") for one in undos)
            packed = encode([value[0] if wanted else None], serializer)
            if len(packed) <= context.settings.max_message_bytes:
                blobs[name] = packed
    return blobs
