"""The chores that every worker shares: no beat and no extra process is needed."""

import time
from collections.abc import Callable

from failwell.context import AppContext
from failwell.engine.stalls import declared
from failwell.maintenance import expiry, job_runner, rescuer, sweeper
from failwell.maintenance.complaints import Complaints
from failwell.maintenance.liveness import LivenessCheck
from failwell.maintenance.stalls import Watch
from failwell.retention import folding, pruner

#: How many runs one round sweeps.
BATCH = 100
#: In seconds.
PRUNE_EVERY = 2.0


class Upkeep:
    def __init__(
        self,
        context: AppContext,
        liveness: LivenessCheck | None = None,
        consumed: Callable[[], list[str]] = list,
    ) -> None:
        self._watch = Watch(context, consumed)
        self._context, self._rescuer = context, rescuer.Rescuer(context, liveness)
        self._complaints = Complaints()
        self._pruned = self._declare_at = 0.0

    def run(self, trusted: Callable[[], bool], stopping: Callable[[], bool] = bool) -> None:
        """One round. ``trusted`` says that this worker has reached the journal for a whole lease.

        Before that, a silent worker may only have been cut off too.
        """
        context, store, complaints = self._context, self._context.store, self._complaints
        assert context.journal is not None
        # What is left in the spool may be the close of a dead worker's step.
        if context.journal.replay(stopping):
            self._rescuer.run(trusted, stopping)
        if time.monotonic() >= self._declare_at:
            with complaints.about("this worker's tasks"):
                if declared.declare(context, afresh=not self._declare_at):
                    self._declare_at = time.monotonic() + declared.EVERY
        job_runner.run_timed(context, complaints, stopping)
        quiet = []
        with self._watch.round():
            for head in () if stopping() else store.due(BATCH, context.lease // 3):
                if stopping():
                    return
                with complaints.about(head.id):
                    folding.fold(context, store, head)
                    if record := sweeper.sweep(context, store, head, trusted(), self._watch):
                        quiet.append(record)
            if trusted():
                self._watch.revisit(stopping)
        self._rescuer.look_at(quiet)
        with complaints.about("the expired steps"):
            expiry.end_overdue(context, quiet, complaints)
        if time.monotonic() - self._pruned >= PRUNE_EVERY:
            self._pruned = time.monotonic()
            with complaints.about("this worker's steps"):
                rescuer.release_finished(context)
            with complaints.about("the pruning"):
                pruner.prune(context, store)
