"""Ends a step from outside the process that ran it: diagnose first, then apply."""

from contextlib import suppress
from dataclasses import dataclass, replace

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from failwell.adapters import sentry
from failwell.adapters.outages import is_outage
from failwell.adapters.results import results_in
from failwell.adapters.results.base import StoredResult
from failwell.context import AppContext, logger
from failwell.core import canvas, outcome, outline, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import Request
from failwell.core.causes import Error
from failwell.core.outcome import Ending, Excused, HandedOn, Requeued, Retried, Succeeded
from failwell.core.records import Record, StepState
from failwell.core.redaction.redact import one_line
from failwell.core.ticket import Ticket
from failwell.engine import addons, jobs
from failwell.engine.containment import Contained
from failwell.engine.joining import heard, recount
from failwell.engine.partial import notes
from failwell.engine.sending import flags_of, sending_as
from failwell.engine.step import admission, chords, passing
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude, run_hooks
from failwell.engine.step.delivery import Delivery
from failwell.engine.step.outbox import Phase
from failwell.errors import Stopped
from failwell.store.interface import Change, Verdict


@dataclass(frozen=True)
class PassedOn:
    """The step's process died only after the work was passed on."""

    outcome: Succeeded | Excused | HandedOn
    #: Its result, if that is stored.
    stored: tuple[object] | None = None
    #: Its chord has counted it.
    counted: bool = False


def saved_message(context: AppContext, run: str, step_key: str) -> bytes | None:
    name = records.MESSAGE + step_key
    return context.store.blobs(run, [name]).get(name)


def revive(
    context: AppContext,
    run: Record,
    step_key: str,
    saved: bytes | None = None,
    claimed: bool = True,
) -> Attempt:
    """A step's attempt from the journal alone. Unless ``claimed``, it has yet to make a claim."""
    record, state = run.latest(step_key), run.step_states[step_key]
    saved = saved or saved_message(context, run.head.id, step_key)
    # Without its message it could be ended, but with no errback and no word to its chord.
    context.payloads.require_keys([saved or b""])
    request: Request = {"id": record.id or step_key, "task": record.task or "?", "args": ()}
    request, content = {**request, "kwargs": {}, "delivery_info": {}}, None
    try:
        message = context.payloads.decode_message(saved or b"")
        request = outline.request_of(message, context.accept)
        request, content = message.request(context.accept), message.content
    except Exception:
        logger.debug("The message of %s[%s] cannot be read", record.task, record.id, exc_info=True)
    resumed = run.get(records.RESUMED)
    flags = flags_of(record) + tickets.REDO * record.redo + run.flags
    flags += tickets.REVOKE_LIFTED * bool(resumed.get("pardoned"))
    ticket = Ticket(run.head.id, step_key, state.attempt_number, state.nonce, record.sender, flags)
    delivery = Delivery(context, ticket._replace(resumed=resumed.get("at", 0)), request, content)
    if claimed:
        attempt = Attempt(delivery, state.owner, Verdict(True, run.cancelled, state.deaths))
    else:
        attempt = Attempt(delivery, context.temporary_owner())
    attempt.note(**vars(changed(record, unreadable=record.unreadable or content is None)))
    return attempt


# Diagnose


def diagnose(attempt: Attempt, run: Record | None, fenced: bool) -> PassedOn | None:
    """Changes nothing."""
    if attempt.record.redo:
        return None
    ticket, live, children = attempt.delivery.ticket, attempt.live_request, _children(attempt, run)
    if _is_replaced(attempt, run):
        return PassedOn(HandedOn(replaced=True))
    known = run and ticket.step_key in run.step_states
    stored = _stored_result(
        attempt, run.latest(ticket.step_key) if run and known else attempt.record
    )
    report = heard.report(attempt, run)
    if fenced and report.state in states.PROPAGATE_STATES:
        return None  # Its chord has that ending, whatever the step has stored since.
    counted = report.state in (states.SUCCESS, heard.JOINED)
    # For any other step, a report with no result is from an earlier use of the chord's id.
    counted &= bool(stored or passing.ignores_result(attempt) or attempt.redelivered)
    if counted and report.succeeded:
        stored = stored or (report.value,)
    # The result may be that of an earlier attempt, which was given up and has run all the same.
    any_fence = fenced or (run and run.each_name(f"{records.FENCE}{ticket.step_key}:"))
    voided = any_fence and (live.chain or live.callbacks)
    if not (counted or (stored and not voided) or _has_sent_all(attempt, children)):
        return None
    if allowed := run and run.get(records.ALLOWED + ticket.key):
        excused = Excused(allowed.get("state", "failed"), Error.load(allowed["error"]))
        return PassedOn(excused, stored, counted)
    return PassedOn(Succeeded(), stored, counted)


def _children(attempt: Attempt, run: Record | None) -> list[AttemptRecord]:
    sender = attempt.delivery.ticket.key
    return [one for one in run.attempts.values() if one.sender == sender] if run else []


def _stored_result(attempt: Attempt, record: AttemptRecord) -> tuple[object] | None:
    schema = addons.schema_of(attempt.context, attempt.delivery.request)
    with schema, Contained("read the result of", attempt.name, attempt.id, but_outages=True):
        stored = results_in(attempt.delivery.backend).read(attempt.id)
        if stored.succeeded and stored.stored_since(record.start):
            return (stored.value,)
    return None


def _stored_ending(attempt: Attempt) -> StoredResult | None:
    """The task or its app may have stored one, as when a user cancels a dead worker's job."""
    with suppress(Exception), addons.schema_of(attempt.context, attempt.delivery.request):
        stored = results_in(attempt.delivery.backend).read(attempt.id)
        if stored.ready and not stored.succeeded and stored.stored_since(attempt.record.start):
            return stored
    return None


def _has_sent_all(attempt: Attempt, children: list[AttemptRecord]) -> bool:
    """Each step that its chain goes on with has shown up. A callback has no id to be known by."""
    live = attempt.live_request
    if not live.chain or live.callbacks:
        return False
    tasks = (one for one in canvas.nested(live.chain[-1]) if not one.get("subtask_type"))
    if not all((one.get("options") or {}).get("task_id") for one in tasks):
        return False
    due = {node.id for node in attempt.following().nodes if attempt.id in node.after}
    return bool(due) and due <= {one.id for one in children}


def _is_replaced(attempt: Attempt, run: Record | None) -> bool:
    return bool(run and any(_replaces(one, attempt, run) for one in _children(attempt, run)))


def _replaces(child: AttemptRecord, attempt: Attempt, run: Record) -> bool:
    """Only one that was a single message: of a group, some members may never have been sent."""
    planned = [node[0] for node in run.get(records.PLAN + child.step_key).get("nodes", ())]
    return child.depth > attempt.record.depth and attempt.id in (child.id, *planned)


# Apply


def _close_if_passed_on(attempt: Attempt, run: Record | None, fenced: bool = False) -> bool:
    fenced = fenced or bool(run and run.is_fenced(attempt.delivery.ticket.key))
    if (found := diagnose(attempt, run, fenced)) is None:
        return False
    live, backend = attempt.live_request, attempt.delivery.backend
    notes.recall(attempt, run)
    # What it had sent died with it, so the plan must say when the run is over.
    if attempt.chord_slot or live.chain or live.callbacks or isinstance(found.outcome, HandedOn):
        attempt.needs(records.SWEEP)
    with addons.schema_of(attempt.context, attempt.delivery.request), recount.again():
        if (found.stored or found.counted) and (slot := attempt.chord_slot):
            [value] = found.stored or (None,)
            with sending_as(attempt), chords.join_of(attempt.context, slot.group, slot.body):
                settled = recount.settles(attempt, backend, live, states.SUCCESS, value)
            if found.stored and not settled and results_in(backend).joins_reports:
                # It counts a member once, and if the body is sent twice the journal drops one.
                passing.tell_chord(attempt, value)
        if fenced:  # What it has sent counts after all.
            attempt.update_run(Change(fields={records.FENCE + attempt.delivery.ticket.key: None}))
        if isinstance(found.outcome, Succeeded):
            attempt.note(notes=["Its process died after it had succeeded."])
            attempt.body.returned(*found.stored or ())
        conclude(attempt, found.outcome)
    return True


def _close_if_just_passed_on(attempt: Attempt, run: Record | None) -> bool:
    """After the fence. A moment before it, a chord or a successor may have taken the work on."""
    with suppress(Exception):  # Then the loss stands, as it would have.
        run = attempt.load_run() or run
        # Its replacement reports under the same name.
        if not _is_replaced(attempt, run) and heard.shut_out(attempt):
            run = attempt.load_run() or run
        if _close_if_passed_on(attempt, run, fenced=True):
            return True
        if run and attempt.live_request.chain:
            _take_back_waiting(attempt, run)
    return False


def _take_back_waiting(attempt: Attempt, run: Record) -> None:
    """The members of a half-sent group that have not begun become as if never sent."""
    context = attempt.context
    for child in _children(attempt, run):
        name, state = child.step_key, run.step_states.get(child.step_key)
        if not state or state.status != records.WAITING or state.attempt_number:
            continue
        step = (run.head.id, name, 0, context.temporary_owner(), context.lease)
        if context.store.begin_ending(*step, "", fence=False).granted:
            attempt.update_run(Change(step_states={name: StepState(0, records.RETURNABLE)}))
            record = {records.attempt_field(name, 0): None}
            attempt.update_run(Change(forget_steps=[name], fields={**record}))


def _close_if_stopped(attempt: Attempt, run: Record | None, stored: StoredResult | None) -> bool:
    """Its chord may have ended on that stop, and would call no errback for a loss."""
    stop = stored.value if stored else None
    if not stored:
        with suppress(Exception), addons.schema_of(attempt.context, attempt.delivery.request):
            stop = heard.stop(attempt, sent_on=bool(_children(attempt, run)))
    if not isinstance(stop, Stopped):
        return False
    attempt.note(notes=["Its process died after it had stopped."])
    conclude(attempt, outcome.stopped(stop.reason))
    return True


def _close_unless_away(attempt: Attempt, run: Record | None) -> bool:
    try:
        return _close_if_passed_on(attempt, run)
    except Exception as error:
        if not is_outage(error):
            raise
        return False


def conclude_deferred(attempt: Attempt, run: Record, ending: Ending) -> None:
    """An ending from outside in an outage is a guess, until the step's result has been read."""
    record, fenced = attempt.record, run.is_fenced(attempt.delivery.ticket.key)
    guess = ending.step_state == "lost" or isinstance(ending.error, TimeLimitExceeded)
    # A chord's poll goes by the fence.
    acted_on = fenced and attempt.chord_slot and not heard.is_counted(attempt)
    if guess and not (acted_on or record.allowed or record.errbacks_called or record.crashed_out):
        attempt.note(error=None)
        close = _close_if_just_passed_on if fenced else _close_unless_away
        if close(attempt, run) or _close_if_stopped(attempt, run, _stored_ending(attempt)):
            return
    conclude(attempt, ending)


def rescue(attempt: Attempt, run: Record) -> None:
    """For a step whose worker is dead."""
    if _close_if_passed_on(attempt, run):
        return
    crashes = len(attempt.deaths) + 1 if attempt.record.acks_late else 0
    if 0 < crashes < attempt.context.settings.max_crashes:
        conclude(attempt, Requeued(crashed=True))
    elif take(attempt, attempt.owner) and not _close_if_just_passed_on(attempt, run):
        _declare_lost(attempt, run, crashes)


def take(attempt: Attempt, take_from: str) -> bool:
    """For a worker's upkeep, which unlike a task may not go on with no answer from the journal."""
    context, (run, step_key, number, *_) = attempt.context, attempt.delivery.ticket
    owner = context.worker.new_owner(attempt)
    verdict = jobs.take_step(context, run, step_key, number, owner, context.lease, take_from)
    if verdict.granted:
        attempt.hold_as(owner, verdict)
    return verdict.granted


def interrupt(attempt: Attempt, ending: Ending) -> bool:
    """Ends a running step from the worker's main process. False if it had ended already."""
    owner = attempt.owner
    attempt.context.worker.note_interrupted(owner)
    if attempt.over or not attempt.claim(spool=False):
        attempt.abandon()
        return False
    run = attempt.load_run()
    if _close_unless_away(attempt, run):
        return False
    # The outage may be over, and only the journal knows whether a successor has run.
    run = run or attempt.load_run(probe=True)
    if not attempt.take_over(owner + "m", owner) or _close_if_just_passed_on(attempt, run):
        return False
    if ending.calls_errbacks and _close_if_stopped(attempt, run, _stored_ending(attempt)):
        return False
    if ending.step_state == "lost" and attempt.delivery.is_poll and _retry(attempt, ending.error):
        return False
    return conclude(attempt, ending)


def end_unstarted(attempt: Attempt, ending: Ending) -> bool:
    """A copy of the message that is running elsewhere is left to finish."""
    attempt.context.worker.note_interrupted(attempt.owner)  # It may just have started here.
    if attempt.over or not attempt.claim(waiting=True, spool=False):
        attempt.abandon()
        return False
    return attempt.take_over(attempt.owner, "") and conclude(attempt, ending)


def end_if_put_back(attempt: Attempt) -> None:
    """For a refused claim in a pool process.

    If a process dies before the worker has seen it start, the pool gives its job to another.
    """
    ticket, run = attempt.delivery.ticket, attempt.load_run()
    state = run and run.step_states.get(ticket.step_key)
    if not (run and state and state.busy and state.attempt_number == ticket.attempt_number):
        return
    if state.owner.split(".")[:2] == attempt.owner.split(".")[:2]:
        dead = revive(attempt.context, run, ticket.step_key)
        if not _close_if_passed_on(dead, run) and dead.take_over(attempt.owner, state.owner):
            _declare_lost(dead, run, 0)


def _declare_lost(attempt: Attempt, run: Record, crashes: int) -> None:
    task, live, worker = attempt.delivery.task, attempt.live_request, attempt.record.worker
    try:
        raise WorkerLostError(
            f"{worker or 'Its worker'} died or was shut down while it ran this task."
        )
    except WorkerLostError as caught:
        error, einfo = caught, ExceptionInfo()
    stored = _stored_ending(attempt)
    if _close_if_stopped(attempt, run, stored) or _retry(attempt, error):
        return
    ending = admission.crashed_out(attempt, crashes) if crashes else outcome.lost(error)
    if not crashes:
        names = map(one_line, (attempt.name, attempt.id, error))
        # With no frame, since Sentry would send its variables, and so the task's arguments.
        bare = (type(error), error, None)
        logger.error("Task %s[%s] is lost: %s", *names, exc_info=bare)
        sentry.capture(bare)
    if not conclude(attempt, replace(ending, store_own=not stored)):
        return
    run_hooks(attempt, ending, einfo)
    if task is not None:
        call = {"task_id": attempt.id, "args": live.args, "kwargs": live.kwargs}
        task.request_stack.push(live)  # Receivers read its headers, as Sentry's monitors do.
        try:
            with addons.schema_of(attempt.context, attempt.delivery.request):
                signals.task_failure.send(
                    task, exception=error, traceback=None, einfo=einfo, **call
                )
        finally:
            task.request_stack.pop()
    # Monitors such as Flower would otherwise show the step as started for ever.
    with attempt.context.app.events.default_dispatcher(hostname=worker or None) as dispatcher:
        dispatcher.send("task-failed", uuid=attempt.id, exception=repr(ending.error), traceback="")


def _retry(attempt: Attempt, error: BaseException) -> bool:
    """Celery's ``retry_on_worker_lost``, for when there is no worker left to see to it."""
    task, live, record = attempt.delivery.task, attempt.live_request, attempt.record
    if task is None or not attempt.delivery.retries_if_lost or record.unsaved or record.unreadable:
        return False
    if task.max_retries is not None and live.retries >= task.max_retries:
        return False
    options = {"countdown": task.default_retry_delay, "retries": live.retries + 1}
    try:
        with sending_as(attempt), attempt.outbox.during(Phase.RETRY):
            task.signature_from_request(live, **options).apply_async()
    except Exception:
        logger.exception("Could not retry %s[%s]", one_line(attempt.name), one_line(attempt.id))
        return False
    return conclude(attempt, Retried(outcome.lost(error)))
