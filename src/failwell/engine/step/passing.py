"""Passes a value or an ending on to all that waits for a step, where Celery would not."""

from celery import states
from celery.canvas import maybe_signature

from failwell.adapters import compat
from failwell.adapters.outages import is_outage
from failwell.context import logger
from failwell.core import canvas, causes, marks, outcome, records
from failwell.core.outcome import Ending
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.engine import addons, errbacks, results
from failwell.engine.containment import Contained
from failwell.engine.partial import notes
from failwell.engine.sending import sending_as
from failwell.engine.step import chords, deferring
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase
from failwell.store.interface import Change


def describe(attempt: Attempt, ending: Ending) -> causes.Error:
    if ending.description:
        return ending.description
    error, delivery, message = ending.raised or ending.error, attempt.delivery, None
    if ending.step_state == "stopped":
        message = str(ending.error).removeprefix(f"{type(error).__name__}: ")
    home = type(delivery.task).__module__ if delivery.task else ""
    with Contained("describe the error of", attempt.name, attempt.id):
        return causes.describe(error, home, delivery.redactor, ending.traceback, message)
    return causes.Error(type(error).__name__, "")


def pass_on(attempt: Attempt, ending: Ending) -> None:
    """Gives the default of an allowed failure, or else ends the workflow. An outage defers it."""
    outbox = attempt.outbox
    allowed = ending.may_be_allowed and attempt.delivery.scopes
    for way in (_allow, _end_workflow) if allowed else (_end_workflow,):
        attempt.note(allowed=way is _allow)
        try:
            way(attempt, ending)
            break
        except Exception as error:
            with Contained("defer the ending of", attempt.name, attempt.id):
                if is_outage(error) and deferring.defer_ending(attempt, ending):
                    return
            logger.exception("Could not pass on the end of %s[%s]", attempt.name, attempt.id)
        # Unless a default has gone on to the next step, the ending counts after all.
        if outbox.dispatched and outbox.children.records:
            break
    excused = attempt.run_cancelled or attempt.body.join_error or attempt.record.allowed
    if ending.calls_errbacks and not excused:
        with Contained("call the errbacks of", attempt.name, attempt.id):
            _call_errbacks(attempt, ending)


def _allow(attempt: Attempt, ending: Ending) -> None:
    notes.note_allowed(attempt, ending.step_state)
    give_default(attempt, attempt.skipped_scope or attempt.delivery.scopes[0])


def _end_workflow(attempt: Attempt, ending: Ending) -> None:
    context, delivery, live = attempt.context, attempt.delivery, attempt.live_request
    error, trace = ending.error, ending.traceback
    stored = ending.store_own and results.stores_errors(context, attempt.name, delivery.request)
    stored = stored and results.store(delivery.backend, live, ending.celery_state, error, trace)
    if delivery.is_poll and not attempt.record.chord_ended and live.args:
        # Nothing else would ever end its chord.
        with chords.polled_by(attempt):
            chords.fail(context, delivery.backend, live.args[1], error)
    named = live.chain or live.callbacks or live.chord
    if attempt.record.unreadable and not named and (run := attempt.load_run()):
        # No message names the later steps, but the plan does.
        for step in assemble(run).after(attempt.id):
            results.store_by_id(context, step.id, step.task, ending.celery_state, error)
    if not attempt.body.join_error:
        leaves = _never_to_run(attempt)
        chords.pass_on(context, leaves, ending.celery_state, error, trace, own=(live, stored))


def _never_to_run(attempt: Attempt) -> list[canvas.Leaf]:
    """It may have sent part of a group before it died. Those members end by themselves."""
    walk, own = attempt.following(), attempt.delivery.ticket
    may_have_sent = own.resumed or (attempt.outside and attempt.record.start)
    run = may_have_sent and walk.groups and attempt.load_run()
    seen = run.attempts.values() if run else ()
    going = {one.id for one in seen if one.sender_key == own.step_key}
    going.discard(attempt.id)
    for node in walk.nodes if going else ():
        if going.issuperset(node.after):
            going.add(node.id)
    return [leaf for leaf in walk.leaves if leaf.id not in going]


def _call_errbacks(attempt: Attempt, ending: Ending) -> None:
    live, backend = attempt.live_request, attempt.delivery.backend
    if not live.errbacks:
        walk = attempt.following()
        errbacks.hint_if_misplaced(attempt.name, attempt.id, walk, attempt.chord_slot)
    elif not _was_given_up(attempt):
        errbacks.call(attempt.context, backend, live, ending.error, ending.traceback)


def _was_given_up(attempt: Attempt) -> bool:
    """While it stood still after its commit. Whoever took the step has called the errbacks."""
    ticket = attempt.delivery.ticket
    if not (run := attempt.may_have_stood_still and attempt.verdict and attempt.load_run()):
        return False
    state, fenced_by = run.step_states.get(ticket.step_key), records.FENCE + ticket.key
    taken = run.fields.get(fenced_by, attempt.owner) != attempt.owner
    return bool(taken and state and state.owner != attempt.owner)


def ignores_result(attempt: Attempt) -> bool:
    own = getattr(attempt.delivery.task, "ignore_result", False)
    return compat.ignores_result(own, attempt.delivery.request)


def inherited(attempt: Attempt) -> dict[str, object]:
    """The options that Celery would take from the running task, for what follows it."""
    live = attempt.live_request
    options = {"parent_id": attempt.id, "root_id": live.root_id or attempt.id}
    if attempt.context.app.conf.task_inherit_parent_priority:
        options["priority"] = live.delivery_info.get("priority")
    return options


def give_value(attempt: Attempt, value: object) -> None:
    """Does for a step that did not return what a worker does for one that did."""
    app, live, outbox = attempt.context.app, attempt.live_request, attempt.outbox
    options = inherited(attempt)
    sends = [(callback, options) for callback in canvas.listed(live.callbacks)]
    if live.chain:
        sends.append((live.chain[-1], options | {"chain": live.chain[:-1]}))
    schema = addons.schema_of(attempt.context, attempt.delivery.request)
    with schema, sending_as(attempt), outbox.during(Phase.ONWARD):
        for signature, own in () if outbox.dispatched else sends:
            compat.publish_onward(app, maybe_signature(signature, app).apply_async, (value,), **own)
        outbox.note_dispatched()
        backend, store = attempt.delivery.backend, not ignores_result(attempt)
        notes.store(attempt, with_result=store)
        compat.plain_type(backend).mark_as_done(backend, attempt.id, value, live, store)


def give_default(attempt: Attempt, scope: marks.Scope) -> None:
    """Goes on with an ``allow_failure`` default. The rest of its scope does the same, unrun."""
    attempt.outbox.skip(scope)
    if slot := attempt.chord_slot:
        body = canvas.body_of(slot.group, slot.body).leaves
        if body and any(one.id == scope.id for one in marks.scopes(body[0].options)):
            name = f"{records.TRIPPED}{digest(slot.group)}:{scope.id}"
            attempt.update_run(Change(fields={name: "{}"}))
    give_value(attempt, scope.default)


def cut(attempt: Attempt, leaves: list[canvas.Leaf]) -> None:
    """The step succeeded, but took away the rest of its chain."""
    reason = f"{attempt.name} ended its chain early"
    attempt.note(cut=True, error=causes.Error("Stopped", reason))
    attempt.keep_value()
    with attempt.outbox.during(Phase.AFTER):
        ending = outcome.stopped(reason)
        chords.pass_on(attempt.context, leaves, ending.celery_state, ending.error)


def after_stored_success(attempt: Attempt, value: object) -> None:
    """The task stored SUCCESS itself and raised ``Ignore``, so Celery has passed nothing on."""
    attempt.body.returned(value)
    if leaves := attempt.following().leaves:
        cut(attempt, leaves)
    if attempt.chord_slot and not attempt.outbox.dispatched:
        tell_chord(attempt, value)


def tell_chord(attempt: Attempt, value: object) -> None:
    with sending_as(attempt), attempt.outbox.during(Phase.ONWARD):
        attempt.delivery.backend.on_chord_part_return(attempt.live_request, states.SUCCESS, value)
