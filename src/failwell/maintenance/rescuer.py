"""Ends the steps whose process is gone."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.exceptions import WorkerLostError

from failwell import points
from failwell.adapters import compat, sentry
from failwell.context import AppContext, delivery_of, logger
from failwell.core import outcome as endings
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.canvas import UNLOCK
from failwell.core.message import Message, unpack_value
from failwell.core.outcome import Ending
from failwell.core.records import Record, Row, dump
from failwell.core.redaction.redact import one_line
from failwell.core.ticket import Ticket
from failwell.engine import addons, results
from failwell.engine.containment import Contained
from failwell.engine.sending import flags_of, sending_as
from failwell.engine.step import deferring, running, settle
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.step_sender import Phase
from failwell.store.interface import CRASHED, RELEASED, Close, Orphan, Store, Verdict


def saved_message(store: Store, run: str, step_key: str) -> bytes | None:
    name = records.MESSAGE + step_key
    return store.blobs(run, [name]).get(name)


def revive(context: AppContext, record: Record, step_key: str, saved: bytes | None) -> Attempt:
    """A step's attempt from the journal alone. With no readable message it is ``blind``."""
    row, held = record.row(step_key), record.step_states[step_key]
    request: dict[str, Any] = {"id": row.get("id", step_key), "task": row.get("task", "?")}
    request |= {"args": (), "kwargs": {}, "delivery_info": {}}
    content = None
    try:
        message = Message.unpack(saved or b"")
        request = message.bare_request()
        request |= message.request(context.accept)
        content = (message.content_type, message.content_encoding, message.body)
    except Exception:
        row["blind"] = True
    flags = flags_of(row) + (tickets.REDO if row.get("redo") else "")
    resumed = record.get("resumed")
    flags += tickets.REVOKE_LIFTED if resumed.get("pardoned") else ""
    ticket = Ticket(
        record.head.id, step_key, held.attempt_number, held.nonce, row.get("sender", ""), flags
    )
    ticket = ticket._replace(resumed=resumed.get("at", 0))
    attempt = Attempt(context, request, ticket, held.owner, content)
    attempt.row |= row
    attempt.verdict = Verdict(True, record.cancelled, held.deaths)
    return attempt


def had_succeeded(attempt: Attempt, record: Record | None) -> bool:
    """Closes the step if its process died only after the work was passed on."""
    if "redo" in attempt.row:
        return False
    with addons.schema_of(attempt.context, attempt.request):
        return _close_if_passed_on(attempt, record)


def _close_if_passed_on(attempt: Attempt, record: Record | None) -> bool:
    if record and _replacement_started(attempt, record):
        attempt.finish_by = records.SWEEP
        attempt.close("replaced")
        return True
    backend, own = attempt.backend, attempt.ticket
    meta = {"status": states.PENDING, "result": None}
    with Contained("read the result of", attempt.name, attempt.id, but_outages=True):
        meta = results.meta_of(backend, attempt.id)
    row = record.row(own.step_key) if record and own.step_key in record.step_states else attempt.row
    stored = meta["status"] == states.SUCCESS and results.stored_since(meta, row.get("start", 0))
    if not stored and not (record and _successor_started(attempt, record)):
        return False
    # Its successors' tokens died with it, so the plan must say when the run is over.
    if attempt.chord_slot or attempt.live_request.chain or attempt.live_request.callbacks:
        attempt.finish_by = records.SWEEP
    if stored and attempt.chord_slot and compat.is_redis(backend):
        # Redis counts a member once, and if the body is sent twice the journal drops one.
        if record:
            compat.before_recount(backend, attempt.live_request)
        with sending_as(attempt), attempt.during(Phase.ONWARD):
            backend.on_chord_part_return(attempt.live_request, states.SUCCESS, meta["result"])
    if allowed := record and record.get(records.ALLOWED + own.key):
        notes = ["Its process died after it had passed on its default."]
        attempt.row |= {"allowed": True, "error": allowed.get("error"), "notes": notes}
        attempt.close(allowed.get("state", "failed"))
    else:
        attempt.row["notes"] = ["Its process died after it had succeeded."]
        attempt.returned = [meta["result"]]
        settle.succeed(attempt)
    return True


def _started_children(attempt: Attempt, record: Record) -> dict[str, Row]:
    """Rows that the children wrote themselves, since the attempt never closed."""
    rows = record.each(records.ATTEMPT).items()
    key = attempt.ticket.key
    return {name.partition(":")[0]: row for name, row in rows if row.get("sender") == key}


def _successor_started(attempt: Attempt, record: Record) -> bool:
    chain = attempt.live_request.chain
    if not chain or chain[-1].get("subtask_type") or attempt.live_request.callbacks:
        return False
    successor = (chain[-1].get("options") or {}).get("task_id")
    return any(row.get("id") == successor for row in _started_children(attempt, record).values())


def _replacement_started(attempt: Attempt, record: Record) -> bool:
    """Only one that was a single message: of a group, some members may never have been sent."""
    for step_key, row in _started_children(attempt, record).items():
        planned = [node[0] for node in record.get(records.PLAN + step_key).get("nodes", ())]
        deeper = row.get("depth", 0) > attempt.row.get("depth", 0)
        if deeper and attempt.id in (row.get("id"), *planned):
            return True
    return False


def interrupt(attempt: Attempt, ending: Ending) -> bool:
    """Ends a running step from the worker's main process. False if it had ended already."""
    journal, owner = attempt.context.journal, attempt.owner
    if attempt.over or not attempt.claim(keep=False):
        attempt.over = True
        return False
    record = journal.ask(lambda store: store.load(attempt.ticket.run)) if journal else None
    try:
        if had_succeeded(attempt, record):
            return False
    except Exception as error:
        if not endings.is_outage(error):
            raise
    if not attempt.take_over(owner + "m", owner):
        return False
    if attempt.name == UNLOCK and ending.step == "lost" and _retry(attempt, ending.error):
        return False
    return settle.settle(attempt, ending)


def end_if_put_back(attempt: Attempt) -> None:
    """For a refused claim in a pool process.

    If a process dies before the worker has seen it start, the pool gives its job to another.
    """
    journal, (run, name, attempt_number, *_) = attempt.journal, attempt.ticket
    record = journal.ask(lambda store: store.load(run)) if journal else None
    step_state = record.step_states.get(name) if record else None
    if (
        record is None
        or step_state is None
        or step_state.attempt_number != attempt_number
        or step_state.status not in records.BUSY
    ):
        return
    if step_state.owner.split(".")[:2] == attempt.owner.split(".")[:2]:
        saved = saved_message(attempt.context.store, run, name)
        dead = revive(attempt.context, record, name, saved)
        if not had_succeeded(dead, record) and dead.take_over(attempt.owner, step_state.owner):
            _declare_lost(dead, 0)


def reap(context: AppContext, store: Store, record: Record, orphaned: Orphan) -> None:
    """Ends one step whose holder is dead, or has handed it over."""
    name, owner = orphaned.step_key, orphaned.owner
    step_state = record.step_states.get(name)
    if step_state is None or step_state.owner != owner or step_state.status not in records.BUSY:
        return
    row = record.row(name)
    if row.get("publisher"):
        row |= {"state": "succeeded", "gap": "Its publisher went silent; members may be missing."}
        close = Close(
            orphaned.run,
            name,
            step_state.attempt_number,
            "sweep",
            dump(row),
            finish_by=records.SWEEP,
        )
        close.status = records.RETURNABLE  # So that its own close still counts, if it comes.
        store.close(close)
        return
    kinds = (records.MESSAGE, records.VALUE, records.DEFERRED)
    blobs = store.blobs(orphaned.run, [kind + name for kind in kinds])
    attempt = revive(context, record, name, blobs.get(records.MESSAGE + name))
    if rest := _left_to_do(attempt, blobs):
        # It was handed over on purpose, so what it had sent by then stands.
        if take(attempt, owner, fence=False):
            rest()
        return
    if had_succeeded(attempt, record):
        return
    crashes = len(step_state.deaths.split()) + 1
    if row.get("late") and crashes < context.settings.max_crashes:
        attempt.close("requeued", CRASHED, keep_message=True)
    elif take(attempt, owner):
        _declare_lost(attempt, crashes if row.get("late") else 0)


def release_finished(context: AppContext, store: Store) -> None:
    """Lets go of the steps that the journal says this worker runs, though they have ended here.

    Their close was lost: with the spool, or when the journal went back to a snapshot.
    """
    ended = [
        one
        for one in store.held(context.worker_id)
        if delivery_of(one.owner) not in context.in_hand and one not in context.unanswered
    ]
    if ended and context.journal and not context.journal.replay():
        return
    for run, name, owner in ended:
        record = store.load(run)
        step_state = record and record.step_states.get(name)
        if not (
            record
            and step_state
            and step_state.owner == owner
            and step_state.status in records.BUSY
        ):
            continue
        row = record.row(name) | {"gap": "The journal missed how a step ended."}
        close = Close(
            run,
            name,
            step_state.attempt_number,
            "sweep",
            "",
            finish_by=records.SWEEP,
            lease=context.lease,
        )
        if delivery_of(owner) in context.succeeded:
            row["state"], close.status = "succeeded", records.RETURNABLE
        else:
            # Still open: the sweep asks the result backend.
            close.owner, close.status, close.keep_message = owner, RELEASED, True
        close.row = dump(row)
        store.close(close)
        names = map(one_line, (row.get("task"), row.get("id")))
        logger.warning("The journal missed the end of %s[%s], so its report has gaps.", *names)


def take(attempt: Attempt, owner: str, fence: bool = True) -> bool:
    """Every worker's upkeep is after this step, so unlike a task it may not go on unanswered."""
    context, (run, step_key, attempt_number, *_) = attempt.context, attempt.ticket
    taken = Orphan(run, step_key, context.new_owner(attempt))
    context.unanswered.add(taken)
    verdict = context.store.begin_ending(
        run, step_key, attempt_number, taken.owner, context.lease, owner, fence
    )
    points.reach("after taking over")
    context.unanswered.discard(taken)
    if verdict.granted:
        attempt.verdict = verdict
        attempt.hold_as(taken.owner)
    return verdict.granted


def _left_to_do(attempt: Attempt, blobs: dict[str, bytes]) -> Callable[[], object] | None:
    """What ``postponing.py`` has put off. A step for which that cannot be read counts as lost."""
    row, step_key, accept = attempt.row, attempt.ticket.step_key, attempt.context.accept
    left: deferring.Left | None = row.pop("unsettled", None)
    if left is None:
        return None
    try:
        attempt.children, attempt.child_ids = row.pop("children", ({}, []))
        attempt.storing = row.pop("dispatched", False)
        if left == "value":
            return partial(go_on, attempt, unpack_value(blobs[records.VALUE + step_key], accept))
        saved = blobs[records.DEFERRED + step_key]
        if left == "retry":
            return partial(_send_retry, attempt, unpack_value(saved, accept))
        fields = json.loads(saved)
        ending = Ending(**fields | {"error": attempt.backend.exception_to_python(fields["error"])})
    except Exception:
        return None
    row["described"] = True
    return partial(settle.settle, attempt, ending)


def _send_retry(attempt: Attempt, call: list[Any]) -> None:
    try:
        with sending_as(attempt), attempt.during(Phase.RETRY):
            attempt.context.app.signature(attempt.name, *call).apply_async()
    except Exception as error:
        if not deferring.keep_retry(attempt, error, call):
            settle.settle(attempt, endings.failed(error))
            return
    settle.retried(attempt)


def go_on(attempt: Attempt, value: Any) -> None:
    """Continues a workflow from a step's value, without running the step."""
    attempt.returned = [value]
    try:
        settle.carry_on(attempt, value)
    except Exception as error:
        if not (endings.is_outage(error) and deferring.put_off_success(attempt)):
            attempt.scopes = []
            settle.settle(attempt, endings.failed(error))
        return
    settle.succeed(attempt)


def _declare_lost(attempt: Attempt, crashes: int) -> None:
    task, live_request = attempt.task, attempt.live_request
    worker = attempt.row.get("worker", "Its worker")
    try:
        raise WorkerLostError(f"{worker} died or was shut down while it ran this task.")
    except WorkerLostError as caught:
        error, einfo = caught, ExceptionInfo()
    if _retry(attempt, error):
        return
    ending = running.crashed_out(attempt, crashes) if crashes else endings.lost(error)
    attempt.row.pop("crashed_out", None)
    if not crashes:
        names = map(one_line, (attempt.name, attempt.id, error))
        logger.error("Task %s[%s] is lost: %s", *names, exc_info=(type(error), error, None))
    if not settle.settle(attempt, ending):
        return
    if not crashes:
        sentry.capture(error)
    running.run_hooks(attempt, ending, einfo)
    if task is not None:
        call = {"task_id": attempt.id, "args": live_request.args, "kwargs": live_request.kwargs}
        with addons.schema_of(attempt.context, attempt.request):
            signals.task_failure.send(task, exception=error, traceback=None, einfo=einfo, **call)
    announce(attempt, "task-failed", exception=repr(ending.error), traceback="")


def _retry(attempt: Attempt, error: BaseException) -> bool:
    """Celery's ``retry_on_worker_lost``, for when there is no worker left to see to it."""
    task, live_request = attempt.task, attempt.live_request
    if not attempt.retries_if_lost or task is None or {"unsaved", "blind"} & set(attempt.row):
        return False
    if task.max_retries is not None and live_request.retries >= task.max_retries:
        return False
    options = {"countdown": task.default_retry_delay, "retries": live_request.retries + 1}
    try:
        with sending_as(attempt), attempt.during(Phase.RETRY):
            task.signature_from_request(live_request, **options).apply_async()
    except Exception:
        logger.exception("Could not retry %s[%s]", one_line(attempt.name), one_line(attempt.id))
        return False
    attempt.row["error"] = vars(settle.describe(attempt, endings.lost(error)))
    settle.retried(attempt)
    return True


def announce(attempt: Attempt, event: str, **fields: Any) -> None:
    """Tells monitors such as Flower, which would otherwise show the step as started for ever."""
    app = attempt.context.app
    with app.events.default_dispatcher(hostname=attempt.row.get("worker")) as dispatcher:
        dispatcher.send(event, uuid=attempt.id, **fields)
