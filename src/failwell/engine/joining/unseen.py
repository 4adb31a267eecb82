"""Ends the runs that may have members which nobody has told the journal of.

Their publisher had no failwell, or has died. Once every queue has let go of what it held by then,
and the workers have had time to note what they took, a member that has not shown up never will.
"""

from dataclasses import replace

from celery.exceptions import WorkerLostError

from failwell.adapters.results import results_in
from failwell.context import AppContext, logger
from failwell.core import outcome, records
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import UNLOCK
from failwell.core.records import Record, StepState
from failwell.core.report import verdict
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.engine import addons, finish, results
from failwell.engine.stalls.queues import Lookout
from failwell.engine.step import orphans
from failwell.engine.step.conclusion import conclude
from failwell.settings import LEASES_OF_DOUBT
from failwell.store.interface import Change

_DIED = "The process that was sending the workflow died part-way; members may be missing."
#: A poll is closed so many attempts ahead, which refuses whichever is on its way.
_POLLS_AHEAD = 1000


def settle(context: AppContext, lookout: Lookout, run: Record) -> bool:
    """True if it has changed the run."""
    if run.cancelled or any(step.task != UNLOCK for _, step in run.open_attempts()):
        return False
    silent = next((one for one in run.attempts.values() if one.is_publisher and one.gap), None)
    if silent and _had_sent_all(run, silent):
        return _rewrite(context, run, changed(silent, gap=""), Change())
    if silent:
        drained = _is_drained(context, lookout, run, silent.end, alone=True)
        return drained and _give_up(context, run, silent)
    if run.open or run.finish_by != records.SWEEP:
        return False
    found = verdict.decide(run, assemble(run), LEASES_OF_DOUBT * context.lease)
    drained = isinstance(found, verdict.Uncounted) and _is_drained(context, lookout, run)
    return drained and finish.finish(context, context.store, run.head.id, run, settled=True)


def _had_sent_all(run: Record, publisher: AttemptRecord) -> bool:
    """Then only its close was lost."""
    attempts = run.attempts.values()
    sent = [one for one in attempts if one.sender_key == publisher.step_key and one.task != UNLOCK]
    if publisher.width and len({one.step_key for one in sent}) >= publisher.width:
        return True
    return bool(publisher.join) and any(
        publisher.join in (one.join, *map(digest, one.errbacks_called))
        for one in attempts
        if not one.is_publisher
    )


def _is_drained(
    context: AppContext, lookout: Lookout, run: Record, sent: int = 0, alone: bool = False
) -> bool:
    """``alone`` also asks that no worker without failwell can have taken a member."""
    sent, grace = max(sent, run.now - run.silence()), context.lease // 3
    used = {one.destination for one in run.attempts.values()} - {""}
    consumed = (queue for one in lookout.workers.values() for queue in one.queues or ())
    logs = {one: lookout.log(one, grace) for one in {*used, *consumed, *context.app.amqp.queues}}
    for queue, log in logs.items():
        if log is None:  # This broker cannot say.
            if run.now - sent < context.settings.stalled_after * 1000:
                return False
        elif alone and queue in used and log.others >= run.head.created:
            return False
        # A queue that nobody has consumed for long must not hold up every other's groups.
        elif queue not in used and log.stuck == log.looked:
            continue
        elif not log.has_left(sent, run.now - grace):
            return False
    return True


def _rewrite(context: AppContext, run: Record, publisher: AttemptRecord, change: Change) -> bool:
    """Unless the run has moved since it was judged. A poll, which always moves, does not count."""
    latest, name = context.store.load(run.head.id), records.attempt_field(publisher.step_key, 0)
    if latest is None or _steps(latest) != _steps(run) or latest.fields[name] != run.fields[name]:
        return False
    change = replace(change, fields={name: publisher.dump()}, due=0)
    return bool(context.store.update(run.head.id, change, None if run.open else latest.version))


def _steps(run: Record) -> dict[str, StepState]:
    return {name: one for name, one in run.step_states.items() if run.latest(name).task != UNLOCK}


def _give_up(context: AppContext, run: Record, publisher: AttemptRecord) -> bool:
    """Opens its step again, so that a rescuer goes on if this process dies. Polls end here."""
    states = {
        poll.step_key: StepState(state.attempt_number + _POLLS_AHEAD, records.CLOSED)
        for state, poll in run.open_attempts()
    }
    states[publisher.step_key] = StepState(0, records.ENDING, context.temporary_owner())
    lost = changed(publisher, state="lost", gap="", unsaved="all", notes=[_DIED])
    if not _rewrite(context, run, lost, Change(step_states=states, lease=context.lease)):
        return False
    if reopened := context.store.load(run.head.id):
        end_as_lost(context, reopened, publisher.step_key)
    return True


def end_as_lost(context: AppContext, run: Record, step_key: str) -> None:
    """Whatever the publisher sends from here on is refused."""
    attempt = orphans.revive(context, run, step_key)
    if not orphans.take(attempt, attempt.owner):
        return
    logger.error("Run %s is lost. %s", run.head.id, _DIED)
    ending, request = outcome.lost(WorkerLostError(_DIED)), attempt.delivery.request
    steps = assemble(run).run.steps
    begun = {step.id for step in steps if step.started}
    waited_for = dict(request["args"]) | {step.id: step.task for step in steps}
    with addons.schema_of(context, request):
        for step_id in waited_for.keys() - begun - {run.head.id}:
            task = waited_for[step_id]
            results.store_by_id(context, step_id, task, ending.celery_state, ending.error)
    for group in {one.chord for one in run.attempts.values()} - {""}:
        results_in(context.app.backend).after_failure(group)
    conclude(attempt, replace(ending, store_own=False))
    finish.finish(context, context.store, run.head.id)
