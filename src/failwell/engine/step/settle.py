"""Ends a step, whoever saw it end: stores the results, calls the errbacks, tells the journal.

The journal hears last. A process that dies half-way is found by the reaper, which starts over.
"""

from dataclasses import replace
from typing import Any

from celery import states
from celery.canvas import maybe_signature

from failwell.adapters import compat
from failwell.context import logger
from failwell.core import canvas, causes, marks, records
from failwell.core import outcome as endings
from failwell.core.marks import Scope
from failwell.core.outcome import Ending
from failwell.core.redaction.redact import one_line
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.engine import addons, errbacks, results
from failwell.engine.containment import Contained
from failwell.engine.sending import sending_as
from failwell.engine.step import chords, deferring, retrying
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.step_sender import Phase
from failwell.store.interface import OVERTAKEN, Change


def settle(attempt: Attempt, ending: Ending) -> bool:
    """Ends a step that did not succeed. False if somebody else has ended it."""
    if attempt.over:
        return False
    if attempt.retried:
        retried(attempt)
        return False
    if not may_end(attempt):
        came_late(attempt)
        return False
    if attempt.cancelled and ending.step == "cancelled":
        ending = endings.cancelled()
    attempt.phase = Phase.AFTER
    if not attempt.row.pop("described", False):
        attempt.row["error"] = vars(describe(attempt, ending))
    live_request = attempt.live_request
    live_request.hostname = live_request.hostname or attempt.row.get("worker")
    if ending.state == states.REVOKED or "crashed_out" in attempt.row:
        # Before the result, whose reader may send the task again at once.
        started = "start" in attempt.row or ending.step == "stopped"
        addons.unlock(attempt.task, live_request, started)
    if "redo" not in attempt.row:
        with sending_as(attempt), addons.schema_of(attempt.context, attempt.request):
            if not _pass_on(attempt, ending):
                return True
    allowed = "allowed" in attempt.row
    status = records.RETURNABLE if ending.returnable and not allowed else records.CLOSED
    attempt.close(ending.step, status, keep_message=not allowed)
    return True


def may_end(attempt: Attempt) -> bool:
    """Whether the step is still this attempt's to end. A fault of ours proves nothing."""
    with Contained("ask the journal for", attempt.name, attempt.id):
        return attempt.commit()
    return True


def _pass_on(attempt: Attempt, ending: Ending) -> bool:
    """False if an outage has put it off."""
    allowed = attempt.scopes and ending.step != "cancelled"
    for way in (_allow, _end_workflow) if allowed else (_end_workflow,):
        attempt.row.pop("allowed", None)
        try:
            way(attempt, ending)
            break
        except Exception as error:
            with Contained("put off the ending of", attempt.name, attempt.id):
                if endings.is_outage(error) and deferring.put_off_ending(attempt, ending):
                    return False
            logger.exception("Could not pass on the end of %s[%s]", attempt.name, attempt.id)
        # Unless a default has gone on to the next step, the ending counts after all.
        if attempt.storing and attempt.children:
            break
    excused = attempt.cancelled or attempt.join_error or "allowed" in attempt.row
    if ending.calls_errbacks and not excused:
        with Contained("call the errbacks of", attempt.name, attempt.id):
            _call_errbacks(attempt, ending)
    return True


def _allow(attempt: Attempt, ending: Ending) -> None:
    attempt.row["allowed"] = True
    _note_allowed(attempt, ending)
    stand_in(attempt, attempt.scopes[0])


def _note_allowed(attempt: Attempt, ending: Ending) -> None:
    """Before its default is stored, which the reaper could not tell from a success."""
    if journal := attempt.journal:
        note = {"state": ending.step, "error": attempt.row["error"] | {"traceback": None}}
        change = Change(fields={records.ALLOWED + attempt.ticket.key: records.dump(note)})
        journal.ask(lambda store: store.update(attempt.ticket.run, change))


def describe(attempt: Attempt, ending: Ending) -> causes.Error:
    error, overrides = ending.raised or ending.error, {}
    if ending.step == "stopped":
        overrides["message"] = str(ending.error).removeprefix(f"{type(error).__name__}: ")
    elif ending.state == states.REVOKED and ending.step == "failed":
        overrides["message"] = "expired before a worker could start it"
    with Contained("describe the error of", attempt.name, attempt.id):
        return causes.describe(
            error, attempt.home, attempt.redactor, trace=ending.traceback, **overrides
        )
    return causes.Error(type(error).__name__, "")


def _end_workflow(attempt: Attempt, ending: Ending) -> None:
    context, live_request, backend = attempt.context, attempt.live_request, attempt.backend
    error, trace = ending.error, ending.traceback
    stored = ending.store_own and results.stores_errors(context, attempt.name, attempt.request)
    stored = stored and results.store(backend, live_request, ending.state, error, trace)
    if attempt.name == canvas.UNLOCK and "chord_ended" not in attempt.row and live_request.args:
        # Nothing else would ever end its chord.
        with chords.join_of(
            context, live_request.args[0], live_request.args[1], live_request.kwargs.get("result")
        ):
            chords.fail(context, backend, live_request.args[1], error)
    if "blind" in attempt.row and context.journal:
        record = context.journal.ask(lambda store: store.load(attempt.ticket.run))
        # No message names the later steps, but the plan does.
        for step in assemble(record).after(attempt.id) if record else ():
            results.store_by_id(context, step.id, step.task, ending.state, error)
    if not attempt.join_error:
        leaves = attempt.following().leaves
        chords.pass_on(context, leaves, ending.state, error, trace, own=(live_request, stored))


def _call_errbacks(attempt: Attempt, ending: Ending) -> None:
    live_request = attempt.live_request
    if live_request.errbacks:
        errbacks.call(
            attempt.context, attempt.backend, live_request, ending.error, ending.traceback
        )
    else:
        errbacks.hint_if_misplaced(
            attempt.name, attempt.id, attempt.following(), attempt.chord_slot
        )


def succeed(attempt: Attempt) -> None:
    """The step's result is stored, and what follows it has been sent."""
    if attempt.over:
        return
    if error := attempt.join_error:
        attempt.keep_value()
        ending = endings.failed(error, causes.format_traceback(error))
        attempt.scopes = []
        settle(attempt, replace(ending, store_own=False))
    elif attempt.row.get("broken"):
        attempt.close("broken", keep_message=True)
    else:
        attempt.close("succeeded", keep_message="cut" in attempt.row)


def carry_on(attempt: Attempt, value: Any) -> None:
    """Does for a step that did not return what a worker does for one that did."""
    app, live_request, dispatch = attempt.context.app, attempt.live_request, not attempt.storing
    options = {"parent_id": attempt.id, "root_id": live_request.root_id or attempt.id}
    if app.conf.task_inherit_parent_priority:
        options["priority"] = live_request.delivery_info.get("priority")
    schema = addons.schema_of(attempt.context, attempt.request)
    with schema, sending_as(attempt), attempt.during(Phase.ONWARD):
        for callback in canvas.listed(live_request.callbacks) if dispatch else ():
            compat.publish_onward(
                app, maybe_signature(callback, app).apply_async, (value,), **options
            )
        if dispatch and live_request.chain:
            successor = maybe_signature(live_request.chain[-1], app)
            rest = live_request.chain[:-1]
            compat.publish_onward(app, successor.apply_async, (value,), chain=rest, **options)
        attempt.storing = True
        ignore = attempt.request.get("ignore_result")
        if ignore is None:
            ignore = getattr(attempt.task, "ignore_result", False)
        backend = attempt.backend
        compat.plain_type(backend).mark_as_done(
            backend, attempt.id, value, live_request, not ignore
        )


def stand_in(attempt: Attempt, scope: Scope) -> None:
    """Goes on with an ``allow_failure`` default. The rest of its scope does the same, unrun."""
    attempt.skip = scope.id
    chord_slot, journal = attempt.chord_slot, attempt.context.journal
    if chord_slot and journal:
        body = canvas.body_of(chord_slot.group, chord_slot.body).leaves
        if body and any(one.id == scope.id for one in marks.scopes(body[0].options)):
            change = Change(
                fields={f"{records.TRIPPED}{digest(chord_slot.group)}:{scope.id}": "{}"}
            )
            journal.ask(lambda store: store.update(attempt.ticket.run, change))
    carry_on(attempt, scope.default)


def cut(attempt: Attempt, leaves: list[canvas.Leaf]) -> None:
    """The step succeeded, but took away the rest of its chain."""
    attempt.row["cut"] = True
    reason = f"{attempt.name} ended its chain early"
    attempt.row["error"] = vars(causes.Error("Stopped", reason))
    attempt.keep_value()
    with attempt.during(Phase.AFTER):
        ending = endings.stopped(reason)
        chords.pass_on(attempt.context, leaves, ending.state, ending.error)


def came_late(attempt: Attempt) -> None:
    """The step has run, but by now it is somebody else's, or has been given up."""
    logger.warning(
        "Task %s[%s] finished late: it had already been ended, so it continues nothing.",
        one_line(attempt.name),
        one_line(attempt.id),
    )
    attempt.over = False
    attempt.close("late", OVERTAKEN)


def retried(attempt: Attempt) -> None:
    """The step has asked for its next turn."""
    if attempt.unsent_retry:
        deferring.put_off_retry(attempt)
        return
    attempt.close("retried")
    with Contained("look for an earlier ending for", attempt.name, attempt.id):
        retrying.restore_ending(attempt)
