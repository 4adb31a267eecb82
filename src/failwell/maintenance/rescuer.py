"""Finds the steps whose owner is gone, and has each ended, released or done as a job."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from failwell.context import AppContext, logger
from failwell.core import records
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import UNLOCK
from failwell.core.records import Record, StepState, worker_of
from failwell.core.redaction.redact import one_line
from failwell.engine import jobs
from failwell.engine.joining import unseen
from failwell.engine.publisher import SILENT
from failwell.engine.stalls import halting
from failwell.engine.step import orphans
from failwell.maintenance import job_runner, sweeper
from failwell.maintenance.complaints import Complaints
from failwell.maintenance.liveness import LivenessCheck
from failwell.store.interface import RELEASED, Close, Orphan

#: How many steps one round looks at.
BATCH = 1000


def _still_holds(run: Record, orphan: Orphan) -> bool:
    state = run.step_states.get(orphan.step_key)
    return bool(state and state.busy and state.owner == orphan.owner)


class Rescuer:
    def __init__(self, context: AppContext, liveness: LivenessCheck | None) -> None:
        """With no ``liveness``, a worker is dead as soon as its lease has run out."""
        self._context, self._liveness = context, liveness
        self._complaints = Complaints()
        self._first_seen: dict[Orphan, float] = {}
        #: Held steps that a sweep found with no live owner. The store's index may lack them.
        self._unindexed: set[Orphan] = set()

    def look_at(self, swept: Iterable[Record]) -> None:
        busy = self._unindexed | {
            Orphan(run.head.id, step_key, state.owner)
            for run in swept
            for step_key, state in run.step_states.items()
            if state.busy and not self._may_be_renewing(run, step_key)
        }
        live = self._context.store.workers() if busy else {}
        self._unindexed = {one for one in busy if worker_of(one.owner) not in live}

    def _may_be_renewing(self, run: Record, step_key: str) -> bool:
        """A publisher is no worker, so that it is not among them says nothing."""
        recent = run.now - run.head.updated < self._context.lease
        return recent and run.latest(step_key).is_publisher

    def run(self, trusted: Callable[[], bool], stopping: Callable[[], bool]) -> None:
        context, store = self._context, self._context.store
        if not trusted():
            return
        overdue = set(store.orphaned(BATCH))
        # The question itself may have waited out an outage.
        if not trusted():
            return
        suspects = overdue | self._unindexed
        silent = {worker_of(one.owner) for one in suspects}
        dead = self._liveness.dead_among(silent) if self._liveness else silent
        if not trusted():
            return
        # Nobody else would rescue the unanswered ones, since their owner is alive.
        found = suspects | context.worker.unanswered
        self._first_seen = {one: at for one, at in self._first_seen.items() if one in found}
        by_run: dict[str, list[Orphan]] = defaultdict(list)
        for one in found:
            by_run[one.run].append(one)
        for run_id, own in by_run.items():
            run = None
            for one in own:
                if stopping():
                    return
                with self._complaints.about(run_id):
                    run = run or store.load(run_id)
                    if not (run and _still_holds(run, one)):
                        self._unindexed.discard(one)
                    elif one in context.worker.unanswered or self._is_due(
                        run, one, one in overdue, dead
                    ):
                        rescue(context, run, one)
                    context.worker.note_answered(one)

    def _is_due(self, run: Record, orphan: Orphan, overdue: bool, dead: set[str]) -> bool:
        attempt = run.latest(orphan.step_key)
        if not overdue and self._may_be_renewing(run, orphan.step_key):
            return False
        # Taking these over early ends nothing, and their owners have no heartbeat. A worker that
        # has taken up a deferred step may have called its errbacks.
        handed_over = attempt.deferred and run.step_states[orphan.step_key].status == records.HELD
        early = overdue and (attempt.is_resume or handed_over)
        if not early and worker_of(orphan.owner) not in dead:
            return False
        if attempt.is_resume or attempt.is_publisher or self._context.task(attempt.task):
            return True
        # A worker that has the task goes first, since it also has its errbacks and hooks.
        first_seen = self._first_seen.setdefault(orphan, time.monotonic())
        return time.monotonic() - first_seen >= self._context.settings.lease / 3


def rescue(context: AppContext, run: Record, orphan: Orphan) -> None:
    attempt = run.latest(orphan.step_key)
    if job := jobs.holding(run, orphan.step_key):
        job_runner.run(context, job)
    elif attempt.is_publisher and attempt.state == "lost":
        unseen.end_as_lost(context, run, orphan.step_key)
    elif attempt.is_publisher:
        # Not fenced: it may have sent everything, and only its close be missing.
        step = (run.head.id, orphan.step_key, 0, sweeper.GUESSER, context.lease, orphan.owner)
        if not context.store.begin_ending(*step, fence=False).granted:
            return
        taken = StepState(0, records.ENDING, sweeper.GUESSER)
        silent = changed(attempt, state="succeeded", gap=SILENT, end=run.now)
        sweeper.close_by_guess(context, run, silent, taken)
    elif not (_was_being_halted(run, attempt) and halting.take_up(context, run, orphan.step_key)):
        orphans.rescue(orphans.revive(context, run, orphan.step_key), run)


def _was_being_halted(run: Record, attempt: AttemptRecord) -> bool:
    """Then no worker had started it, so it is not lost.

    A missing start alone may be a gap. The fence shows that it was being ended from outside.
    """
    fenced = run.is_fenced(f"{attempt.step_key}:{attempt.attempt_number}")
    return run.cancelled and fenced and not attempt.start and attempt.task != UNLOCK


def release_finished(context: AppContext) -> None:
    """Lets go of the steps that the journal says this worker runs, though they have ended here.

    Their close was lost: with the spool, or when the journal went back to a snapshot.
    """
    held = context.store.held(context.worker.id)
    ended = [one for one in held if not context.worker.has_in_hand(one.owner)]
    if ended and context.journal and not context.journal.replay():
        return
    for one in set(ended) - context.worker.unanswered:
        if (run := context.store.load(one.run)) and _still_holds(run, one):
            attempt = changed(run.latest(one.step_key), gap="The journal missed how a step ended.")
            _release(context, run, attempt, one.owner)
            names = map(one_line, (attempt.task, attempt.id))
            logger.warning("The journal missed the end of %s[%s], so its report has gaps.", *names)


def _release(context: AppContext, run: Record, attempt: AttemptRecord, owner: str) -> None:
    if context.worker.has_succeeded(owner):
        sweeper.close_by_guess(context, run, changed(attempt, state="succeeded"))
        return
    # Still open: the sweeper asks the result backend.
    step = (run.head.id, attempt.step_key, attempt.attempt_number, owner, attempt.dump())
    context.store.close(Close(*step, finish_by=records.SWEEP, status=RELEASED, keep_message=True))
