"""Ends the runs that may have members which nobody has told the journal of.

Their publisher had no failwell, or has died. Once the members' queues have let go of what they held
by then, and the workers have had time to note what they took, one that has not shown up never will.
"""

import time
from dataclasses import replace

from celery.exceptions import WorkerLostError

from failwell.adapters.results import results_in
from failwell.context import AppContext, logger
from failwell.core import outcome, records
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import UNLOCK
from failwell.core.records import KEPT_ATTEMPTS, Record, StepState
from failwell.core.report import verdict
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.engine import addons, finish, results
from failwell.engine.stalls.queues import Lookout, Worker
from failwell.engine.step import orphans
from failwell.engine.step.conclusion import conclude
from failwell.settings import LEASES_OF_DOUBT
from failwell.store.interface import Change

_DIED = "The process that was sending the workflow died part-way; members may be missing."
#: A poll is closed so many attempts ahead, which refuses whichever is on its way.
_POLLS_AHEAD = 1000


class Roster:
    """The workers that this one has seen. One that has gone may have taken a spool with it."""

    def __init__(self) -> None:
        self._began, self._present = time.monotonic(), dict[str, Worker]()
        #: By queue: when one of its consumers was last found gone.
        self._left: dict[str, float] = {}

    def update(self, workers: dict[str, Worker]) -> None:
        for gone in self._present.keys() - workers.keys():
            self._left |= dict.fromkeys(self._present[gone].queues or (), time.monotonic())
        self._present = workers

    def has_kept(self, queue: str, seconds: float) -> bool:
        """Whether the queue is known to have lost no consumer for so long."""
        return time.monotonic() - self._left.get(queue, self._began) > seconds


def settle(context: AppContext, lookout: Lookout, roster: Roster, run: Record) -> bool:
    """True if it has changed the run."""
    if run.cancelled or not run.only_polls:
        return False
    if silent := run.silent_publisher:
        if _had_sent_all(run, silent):
            return _rewrite(context, run, changed(silent, gap=""), Change())
        return _broke_off(context, lookout, roster, run, silent) and _give_up(context, run, silent)
    if run.open or run.finish_by != records.SWEEP:
        return False
    found = verdict.decide(run, assemble(run), LEASES_OF_DOUBT * context.lease)
    drained = isinstance(found, verdict.Uncounted) and _is_drained(context, lookout, run)
    return drained and finish.finish(context, context.store, run.head.id, run, settled=True)


def _sent_by(run: Record, publisher: AttemptRecord) -> list[AttemptRecord]:
    return [one for one in run.attempts.values() if one.sender_key == publisher.step_key]


def _had_sent_all(run: Record, publisher: AttemptRecord) -> bool:
    """Then only its close was lost."""
    members = {one.step_key for one in _sent_by(run, publisher) if one.task != UNLOCK}
    if 0 < run.get(records.MEMBERS).get("width", 0) <= len(members):
        return True
    return bool(publisher.join) and any(
        publisher.join in (one.join, *map(digest, one.errbacks_called))
        for one in run.attempts.values()
        if not one.is_publisher
    )


def _broke_off(
    context: AppContext, lookout: Lookout, roster: Roster, run: Record, publisher: AttemptRecord
) -> bool:
    """True only with proof that a member was never sent. With none, the run stalls."""
    if run.step_states.get(publisher.step_key, StepState()).status == records.CLOSED:
        return True  # It said so itself, as it exited.
    queues, sent = run.get(records.MEMBERS).get("queues"), _sent_by(run, publisher)
    if not queues or any(one.task != UNLOCK and one.destination not in queues for one in sent):
        return False
    roster.update(lookout.workers)
    age = (run.now - run.head.created) / 1000
    if has_gaps(run, sent) or not all(roster.has_kept(queue, age) for queue in queues):
        return False
    since, grace = max(publisher.end, run.now - run.silence()), context.lease // 3
    for queue in queues:
        log = lookout.log(queue, grace)
        # Workers with failwell consume it, and nothing else does.
        if not log or log.rough or not log.others < run.head.created <= log.ours:
            return False
        if not log.has_left(since, lookout.told_by(queue, run.now - grace), any_priority=True):
            return False
    return _is_drained(context, lookout, run)


def has_gaps(run: Record, sent: list[AttemptRecord]) -> bool:
    """Then a member may be missing only from the record."""
    attempts = run.attempts.values()
    polls = [one for one in attempts if one.task == UNLOCK]
    seen = len({one.step_key for one in (*sent, *polls)})
    return (
        any(one.position >= seen for one in sent)
        or any(one.sender and one.sender_key not in run.step_states for one in attempts)
        # Only its first attempt, which has given way, said who had sent it.
        or any(one.attempt_number >= KEPT_ATTEMPTS and one.task != UNLOCK for one in attempts)
        or bool(run.guesses())
    )


def _is_drained(context: AppContext, lookout: Lookout, run: Record) -> bool:
    sent, grace = run.now - run.silence(), context.lease // 3
    used = {one.destination for one in run.attempts.values()}
    for queue, log in lookout.every_log(run, grace).items():
        if (log is None or log.rough) and run.now - sent < context.settings.stalled_after * 1000:
            return False  # This broker cannot say for sure.
        if log is None:
            if lookout.is_away:
                return False
        # A queue that nobody has consumed for long must not hold up every other's groups.
        elif queue not in used and log.stuck == log.looked:
            continue
        elif not log.seems_to_have_left(sent, run.now - grace):
            return False
    return not any(one.behind for one in lookout.workers.values())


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
