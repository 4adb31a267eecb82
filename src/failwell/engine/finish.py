"""Ends a run whose last token has closed: its state, its causes and its ``on_end`` handlers."""

import base64
from collections.abc import Iterator
from typing import Any

from celery import states
from celery.exceptions import ChordError
from kombu.exceptions import EncodeError

from failwell import points, signals
from failwell.adapters import compat
from failwell.context import AppContext, logger
from failwell.core import outcome as endings
from failwell.core import records
from failwell.core.canvas import Sig
from failwell.core.causes import Error, cause_id
from failwell.core.message import pack_value, unpack_value
from failwell.core.records import Record, dump
from failwell.core.redaction.redact import shorten
from failwell.core.report import proof
from failwell.core.report.assemble import Assembly, assemble, flat
from failwell.core.report.run import Run, Step
from failwell.core.states import RunState
from failwell.core.ticket import digest
from failwell.engine import errbacks, results
from failwell.engine.containment import Contained
from failwell.engine.sending import Sender, sending_as
from failwell.maintenance.liveness import PATIENCE
from failwell.retention import eviction
from failwell.store.interface import Change, Store

#: The kinds of cause that are expected endings, and raise no alert.
EXPECTED = ("stopped", "cancelled")
#: Stands for the member of a failed chord for as long as the journal has not heard which it was.
_UNKNOWN_MEMBER = records.GUESSED + "member"


def finish(
    context: AppContext,
    store: Store,
    run_id: str,
    record: Record | None = None,
    body: Sig | None = None,
) -> bool:
    """False if the run is not over after all. ``body`` is that of its last step's chord."""
    points.reach("before finishing")
    record = record or store.load(run_id)
    if record is None or record.open or record.head.state != "running":
        return False
    assembly = assemble(record)
    run, state = assembly.run, assembly.verdict
    if _correct_blame(context, store, record, assembly, body):
        return finish(context, store, run_id)
    if not _is_proven(record, assembly):
        return False
    for step in run.steps:
        step.state = "skipped" if step.state == "pending" else step.state
    causes = {cause["id"]: cause for step in run.steps for cause in _causes(step)}
    change = _ending(context, record, assembly, state)
    change.causes = {name: dump(cause) for name, cause in causes.items()}
    updated = store.update(run_id, change, record.version)
    if updated is None:
        return False
    for name in updated.opened:
        if causes[name]["kind"] not in EXPECTED:
            signals.cause_opened.send(sender=context.app, cause=causes[name], run_id=run_id)
    record.version, record.head.state = updated.version, state
    send_handlers(context, store, record)
    if updated.full:
        # A burst of large messages could fill Redis before the next pruning.
        eviction.make_room(context, store)
    return True


def _is_proven(record: Record, assembly: Assembly) -> bool:
    """With no token open, whether nothing of the run can still be on its way."""
    if any(step.state == "pending" for step in assembly.run.steps):
        return proof.is_complete(record)
    if assembly.verdict not in ("succeeded", "partial"):
        return True
    return not (proof.misses_a_failure(record) or proof.may_miss_members(record, assembly))


def _correct_blame(
    context: AppContext, store: Store, record: Record, assembly: Assembly, body: Sig | None
) -> bool:
    """Sees to a chord that has failed with no step to show for it. True if the run has changed."""
    steps, run_id = assembly.run.steps, record.head.id
    halted = sum(step.halts for step in steps)
    if _UNKNOWN_MEMBER in record.fields and halted > 1:
        return store.update(run_id, Change(fields={_UNKNOWN_MEMBER: None})) is not None
    if pending := [step for step in steps if step.state == "pending"]:
        if unjoined := proof.is_complete(record) and assembly.first_unjoined(pending):
            _fail_unjoined(context, store, record, unjoined, assembly.after(unjoined.id), body)
        return bool(unjoined)
    # The member's own record may still be on its way.
    waited = record.now - record.head.updated >= PATIENCE * context.lease
    if halted or not (waited and proof.misses_a_failure(record)):
        return False
    error = Error("ChordError", "A member of a chord did not succeed; see the result backend.")
    row = {"id": "unknown", "task": "celery.chord", "state": "failed", "error": vars(error)}
    change = Change(fields={_UNKNOWN_MEMBER: dump(row | {"gap": "The journal missed which."})})
    return store.update(run_id, change, record.version) is not None


def _ending(context: AppContext, record: Record, assembly: Assembly, state: RunState) -> Change:
    summary = dump(summarise(assembly.run, state))
    change = Change(state=state, summary=summary, due=-1)
    if "dismissed" in record.fields:
        change.fields["dismissed"] = None
    if state in ("failed", "stopped", "cancelled"):
        _keep_final_results(context, assembly, change)
    ending = f"{assembly.run.resumes}:{state}"
    if _handlers(record, state) and record.fields.get("announced") != ending:
        change.fields |= {"announced": ending, records.OUTBOX + ending: summary}
    record.fields.update({name: value for name, value in change.fields.items() if value})
    if record.each(records.OUTBOX):
        # If this process dies before it has sent them, the sweep does.
        change.due = context.lease // 3
    return change


def _fail_unjoined(
    context: AppContext,
    store: Store,
    record: Record,
    step: Step,
    later: list[Step],
    body: Sig | None,
) -> None:
    """Every member of a chord succeeded, and nothing is left to send its body."""
    error = ChordError(
        "The chord's members succeeded, but Celery never started its body. Its count of them was "
        "lost: to result_expires, to eviction, or to a restart of the result backend."
    )
    row = {"id": step.id, "task": step.task, "state": "failed"}
    row_text = dump(row | {"error": vars(Error("ChordError", str(error)))})
    change = Change(fields={records.GUESSED + digest(step.id): row_text})
    if store.update(record.head.id, change, record.version):
        with Contained("store the result of", step.task, step.id):
            for doomed in (step, *later):
                results.store_by_id(context, doomed.id, doomed.task, states.FAILURE, error)
        if body:
            with sending_as(Sender(context, parent=record.head.id)):
                errbacks.call_for_body(context, context.app.backend, body, error)


def summarise(run: Run, state: RunState) -> dict[str, Any]:
    """Small enough to list, and to send to an ``on_end`` handler."""
    cause = None
    if step := run.cause:
        error = step.error or (step.failed_items[0].error if step.failed_items else None)
        cause = {"id": step.id, "task": step.task, "state": step.state}
        cause |= {"type": error.type, "message": shorten(error.message, 300)} if error else {}
    return {"id": run.id, "state": state, "cause": cause, "counts": run.counts}


def _causes(step: Step) -> Iterator[dict[str, str]]:
    def cause(kind: str, error: Error) -> dict[str, str]:
        about = {"kind": kind, "task": step.task, "type": error.type, "place": error.place}
        return {"id": cause_id(kind, step.task, error), **about, "message": error.message[:300]}

    if step.outcome == "succeeded":
        return
    if step.error and (step.halts or step.allowed):
        kind = "allowed" if step.allowed else "stopped" if step.cut else step.state
        yield cause(kind, step.error)
    if not step.halts:
        for error in {id(item.error): item.error for item in step.failed_items}.values():
            yield cause("item", error)


def _keep_final_results(context: AppContext, assembly: Assembly, change: Change) -> None:
    """A group's good results may have expired by the time that its bad members are resumed."""
    done = [
        step.id for step in flat(assembly.finals()) if not step.halts and step.state != "skipped"
    ]
    backend = context.app.backend
    with Contained("keep the results of", "run", assembly.run.id):
        try:
            if values := results.successes(backend, done):
                change.blobs[records.RESULTS] = pack_value(values, backend.serializer)
        except Exception as error:
            if not (isinstance(error, EncodeError) or endings.is_outage(error)):
                raise


def _handlers(record: Record, state: str) -> dict[str, dict[str, Any]]:
    found = record.each(records.HANDLER)
    return {name: one for name, one in found.items() if state in (one.get("when") or [state])}


def send_handlers(context: AppContext, store: Store, record: Record, again: bool = False) -> None:
    """Two messages for one handler start the same run, so the journal drops the second.

    It cannot in an outage, so a sender that comes ``again`` leaves out those that have arrived.
    """
    run_id, outbox = record.head.id, record.each(records.OUTBOX)
    if not outbox:
        return
    points.reach("before handlers")
    for ending, summary in outbox.items():
        for name, handler in _handlers(record, summary.get("state", "")).items():
            sender = Sender(context, parent=run_id, seed=(run_id, ending, name))
            if again and _has_arrived(store, sender.new_run().run):
                continue
            try:
                signature = unpack_value(base64.b64decode(handler["signature"]), context.accept)
                with sending_as(sender), compat.as_current(context.app):
                    context.app.signature(signature).apply_async((summary,))
            except Exception as error:
                if endings.is_outage(error):
                    return
                logger.exception("Could not send an on_end handler of run %s", run_id)
            points.reach("after a handler")
    sent = Change(fields=dict.fromkeys(records.OUTBOX + ending for ending in outbox))
    store.update(run_id, sent)


def _has_arrived(store: Store, run_id: str) -> bool:
    """A handler that is a group has its run as soon as its sending begins, which proves nothing."""
    record = store.load(run_id)
    return bool(
        record and not any(record.row(name).get("publisher") for name in record.step_states)
    )
