"""Ends the steps whose process is gone."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.exceptions import WorkerLostError

from failwell import compat, points
from failwell.actions import addons, alerts, endings, postponing, results, running, settle
from failwell.actions.attempt import Attempt
from failwell.actions.containment import Contained
from failwell.actions.endings import Ending
from failwell.actions.sending import flags_of, sending_as
from failwell.actions.site import Site, delivery_of, logger
from failwell.actions.step_sender import Phase
from failwell.journal.store import CRASHED, RELEASED, Close, Store, Stranded, Verdict
from failwell.model import records
from failwell.model import ticket as tickets
from failwell.model.canvas import UNLOCK
from failwell.model.message import Message, unpack_value
from failwell.model.records import Record, Row, dump
from failwell.model.redact import one_line
from failwell.model.ticket import Ticket


def saved_message(store: Store, run: str, token: str) -> bytes | None:
    name = records.MESSAGE + token
    return store.blobs(run, [name]).get(name)


def revive(site: Site, record: Record, token: str, saved: bytes | None) -> Attempt:
    """A step's attempt from the journal alone. With no readable message it is ``blind``."""
    row, held = record.row(token), record.tokens[token]
    request: dict[str, Any] = {"id": row.get("id", token), "task": row.get("task", "?")}
    request |= {"args": (), "kwargs": {}, "delivery_info": {}}
    content = None
    try:
        message = Message.unpack(saved or b"")
        request = message.bare_request()
        request |= message.request(site.accept)
        content = (message.content_type, message.content_encoding, message.body)
    except Exception:
        row["blind"] = True
    flags = flags_of(row) + (tickets.REDO if row.get("redo") else "")
    resumed = record.get("resumed")
    flags += tickets.PARDONED if resumed.get("pardoned") else ""
    ticket = Ticket(record.head.id, token, held.turn, held.nonce, row.get("sender", ""), flags)
    ticket = ticket._replace(resumed=resumed.get("at", 0))
    attempt = Attempt(site, request, ticket, held.holder, content)
    attempt.row |= row
    attempt.verdict = Verdict(True, record.cancelled, held.deaths)
    return attempt


def had_succeeded(attempt: Attempt, record: Record | None) -> bool:
    """Closes the step if its process died only after the work was passed on."""
    if "redo" in attempt.row:
        return False
    with addons.schema_of(attempt.site, attempt.request):
        return _close_if_passed_on(attempt, record)


def _close_if_passed_on(attempt: Attempt, record: Record | None) -> bool:
    if record and _replacement_started(attempt, record):
        attempt.care = records.SWEEP
        attempt.close("replaced")
        return True
    backend, own = attempt.backend, attempt.ticket
    meta = {"status": states.PENDING, "result": None}
    with Contained("read the result of", attempt.name, attempt.id, but_outages=True):
        meta = results.meta_of(backend, attempt.id)
    row = record.row(own.token) if record and own.token in record.tokens else attempt.row
    stored = meta["status"] == states.SUCCESS and results.stored_since(meta, row.get("start", 0))
    if not stored and not (record and _successor_started(attempt, record)):
        return False
    # Its successors' tokens died with it, so the plan must say when the run is over.
    if attempt.seat or attempt.context.chain or attempt.context.callbacks:
        attempt.care = records.SWEEP
    if stored and attempt.seat and compat.is_redis(backend):
        # Redis counts a member once, and if the body is sent twice the journal drops one.
        if record:
            compat.before_recount(backend, attempt.context)
        with sending_as(attempt), attempt.during(Phase.ONWARD):
            backend.on_chord_part_return(attempt.context, states.SUCCESS, meta["result"])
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
    rows = record.each(records.ROW).items()
    key = attempt.ticket.key
    return {name.partition(":")[0]: row for name, row in rows if row.get("sender") == key}


def _successor_started(attempt: Attempt, record: Record) -> bool:
    chain = attempt.context.chain
    if not chain or chain[-1].get("subtask_type") or attempt.context.callbacks:
        return False
    successor = (chain[-1].get("options") or {}).get("task_id")
    return any(row.get("id") == successor for row in _started_children(attempt, record).values())


def _replacement_started(attempt: Attempt, record: Record) -> bool:
    """Only one that was a single message: of a group, some members may never have been sent."""
    for token, row in _started_children(attempt, record).items():
        planned = [node[0] for node in record.get(records.PLAN + token).get("nodes", ())]
        deeper = row.get("depth", 0) > attempt.row.get("depth", 0)
        if deeper and attempt.id in (row.get("id"), *planned):
            return True
    return False


def interrupt(attempt: Attempt, ending: Ending) -> bool:
    """Ends a running step from the worker's main process. False if it had ended already."""
    journal, holder = attempt.site.journal, attempt.holder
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
    if not attempt.take_over(holder + "m", holder):
        return False
    if attempt.name == UNLOCK and ending.step == "lost" and _retry(attempt, ending.error):
        return False
    return settle.settle(attempt, ending)


def end_if_put_back(attempt: Attempt) -> None:
    """For a refused claim in a pool process.

    If a process dies before the worker has seen it start, the pool gives its job to another.
    """
    journal, (run, name, turn, *_) = attempt.journal, attempt.ticket
    record = journal.ask(lambda store: store.load(run)) if journal else None
    token = record.tokens.get(name) if record else None
    if record is None or token is None or token.turn != turn or token.status not in records.BUSY:
        return
    if token.holder.split(".")[:2] == attempt.holder.split(".")[:2]:
        saved = saved_message(attempt.site.store, run, name)
        dead = revive(attempt.site, record, name, saved)
        if not had_succeeded(dead, record) and dead.take_over(attempt.holder, token.holder):
            _declare_lost(dead, 0)


def reap(site: Site, store: Store, record: Record, stranded: Stranded) -> None:
    """Ends one step whose holder is dead, or has handed it over."""
    name, holder = stranded.token, stranded.holder
    token = record.tokens.get(name)
    if token is None or token.holder != holder or token.status not in records.BUSY:
        return
    row = record.row(name)
    if row.get("publisher"):
        row |= {"state": "succeeded", "gap": "Its publisher went silent; members may be missing."}
        close = Close(stranded.run, name, token.turn, "sweep", dump(row), care=records.SWEEP)
        close.status = records.RETURNABLE  # So that its own close still counts, if it comes.
        store.close(close)
        return
    kinds = (records.MESSAGE, records.VALUE, records.UNSETTLED)
    blobs = store.blobs(stranded.run, [kind + name for kind in kinds])
    attempt = revive(site, record, name, blobs.get(records.MESSAGE + name))
    if rest := _left_to_do(attempt, blobs):
        # It was handed over on purpose, so what it had sent by then stands.
        if take(attempt, holder, fence=False):
            rest()
        return
    if had_succeeded(attempt, record):
        return
    crashes = len(token.deaths.split()) + 1
    if row.get("late") and crashes < site.settings.max_crashes:
        attempt.close("requeued", CRASHED, keep_message=True)
    elif take(attempt, holder):
        _declare_lost(attempt, crashes if row.get("late") else 0)


def release_finished(site: Site, store: Store) -> None:
    """Lets go of the steps that the journal says this worker runs, though they have ended here.

    Their close was lost: with the spool, or when the journal went back to a snapshot.
    """
    ended = [
        one
        for one in store.held(site.boot)
        if delivery_of(one.holder) not in site.in_hand and one not in site.unanswered
    ]
    if ended and site.journal and not site.journal.replay():
        return
    for run, name, holder in ended:
        record = store.load(run)
        token = record and record.tokens.get(name)
        if not (record and token and token.holder == holder and token.status in records.BUSY):
            continue
        row = record.row(name) | {"gap": "The journal missed how a step ended."}
        close = Close(run, name, token.turn, "sweep", "", care=records.SWEEP, lease=site.lease)
        if delivery_of(holder) in site.succeeded:
            row["state"], close.status = "succeeded", records.RETURNABLE
        else:
            # Still open: the sweep asks the result backend.
            close.holder, close.status, close.keep_message = holder, RELEASED, True
        close.row = dump(row)
        store.close(close)
        names = map(one_line, (row.get("task"), row.get("id")))
        logger.warning("The journal missed the end of %s[%s], so its report has gaps.", *names)


def take(attempt: Attempt, holder: str, fence: bool = True) -> bool:
    """Every worker's upkeep is after this step, so unlike a task it may not go on unanswered."""
    site, (run, token, turn, *_) = attempt.site, attempt.ticket
    taken = Stranded(run, token, site.new_holder(attempt))
    site.unanswered.add(taken)
    verdict = site.store.seize(run, token, turn, taken.holder, site.lease, holder, fence)
    points.reach("after taking over")
    site.unanswered.discard(taken)
    if verdict.granted:
        attempt.verdict = verdict
        attempt.hold_as(taken.holder)
    return verdict.granted


def _left_to_do(attempt: Attempt, blobs: dict[str, bytes]) -> Callable[[], object] | None:
    """What ``postponing.py`` has put off. A step for which that cannot be read counts as lost."""
    row, token, accept = attempt.row, attempt.ticket.token, attempt.site.accept
    left: postponing.Left | None = row.pop("unsettled", None)
    if left is None:
        return None
    try:
        attempt.children, attempt.child_ids = row.pop("children", ({}, []))
        attempt.storing = row.pop("dispatched", False)
        if left == "value":
            return partial(go_on, attempt, unpack_value(blobs[records.VALUE + token], accept))
        saved = blobs[records.UNSETTLED + token]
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
            attempt.site.app.signature(attempt.name, *call).apply_async()
    except Exception as error:
        if not postponing.keep_retry(attempt, error, call):
            settle.settle(attempt, endings.failed(error))
            return
    settle.retried(attempt)


def go_on(attempt: Attempt, value: Any) -> None:
    """Continues a workflow from a step's value, without running the step."""
    attempt.returned = [value]
    try:
        settle.carry_on(attempt, value)
    except Exception as error:
        if not (endings.is_outage(error) and postponing.put_off_success(attempt)):
            attempt.scopes = []
            settle.settle(attempt, endings.failed(error))
        return
    settle.succeed(attempt)


def _declare_lost(attempt: Attempt, crashes: int) -> None:
    task, context = attempt.task, attempt.context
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
        alerts.capture(error)
    running.run_hooks(attempt, ending, einfo)
    if task is not None:
        call = {"task_id": attempt.id, "args": context.args, "kwargs": context.kwargs}
        with addons.schema_of(attempt.site, attempt.request):
            signals.task_failure.send(task, exception=error, traceback=None, einfo=einfo, **call)
    announce(attempt, "task-failed", exception=repr(ending.error), traceback="")


def _retry(attempt: Attempt, error: BaseException) -> bool:
    """Celery's ``retry_on_worker_lost``, for when there is no worker left to see to it."""
    task, context = attempt.task, attempt.context
    if not attempt.retries_if_lost or task is None or {"unsaved", "blind"} & set(attempt.row):
        return False
    if task.max_retries is not None and context.retries >= task.max_retries:
        return False
    options = {"countdown": task.default_retry_delay, "retries": context.retries + 1}
    try:
        with sending_as(attempt), attempt.during(Phase.RETRY):
            task.signature_from_request(context, **options).apply_async()
    except Exception:
        logger.exception("Could not retry %s[%s]", one_line(attempt.name), one_line(attempt.id))
        return False
    attempt.row["error"] = vars(settle.describe(attempt, endings.lost(error)))
    settle.retried(attempt)
    return True


def announce(attempt: Attempt, event: str, **fields: Any) -> None:
    """Tells monitors such as Flower, which would otherwise show the step as started for ever."""
    app = attempt.site.app
    with app.events.default_dispatcher(hostname=attempt.row.get("worker")) as dispatcher:
        dispatcher.send(event, uuid=attempt.id, **fields)
