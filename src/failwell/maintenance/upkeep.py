"""The chores that every worker shares: no beat and no extra process is needed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from failwell.context import AppContext, logger
from failwell.core import outcome as endings
from failwell.core import records
from failwell.core.records import Record, worker_of
from failwell.engine import resume
from failwell.errors import JournalUnavailable
from failwell.maintenance import expiry, rescuer, sweeper
from failwell.maintenance.liveness import LivenessCheck
from failwell.retention import folding, pruner
from failwell.store.interface import Orphan

BATCH = 100
#: In seconds.
PRUNE_EVERY = 2.0


def _still_holds(record: Record, orphaned: Orphan) -> bool:
    step_state = record.step_states.get(orphaned.step_key)
    return bool(
        step_state and step_state.owner == orphaned.owner and step_state.status in records.BUSY
    )


class Upkeep:
    def __init__(self, context: AppContext, liveness: LivenessCheck | None = None) -> None:
        """With no ``vigil``, a worker is dead as soon as its lease has run out."""
        self.context, self._liveness = context, liveness
        self._pruned = 0.0
        self._complaints: dict[str, float] = {}
        self._first_seen: dict[Orphan, float] = {}
        #: Held tokens that a sweep found with no live holder. The store's index may lack them.
        self._unindexed: set[Orphan] = set()

    def run(self, trusted: Callable[[], bool], stopping: Callable[[], bool] = bool) -> None:
        """One round. ``trusted`` says that this worker has reached the journal for a whole lease.

        Before that, a silent worker may only have been cut off too.
        """
        context, store = self.context, self.context.store
        assert context.journal is not None
        # What is left in the spool may be the close of a dead worker's step.
        if context.journal.replay(stopping):
            self._reap(trusted, stopping)
        quiet = []
        for head in () if stopping() else store.due(BATCH, context.lease // 3):
            if stopping():
                return
            with self._contained(head.id):
                folding.fold(context, store, head)
                if record := sweeper.sweep(context, store, head, trusted()):
                    quiet.append(record)
        self._note_unindexed(quiet)
        self._expire(quiet)
        if time.monotonic() - self._pruned >= PRUNE_EVERY:
            self._pruned = time.monotonic()
            with self._contained("this worker's steps"):
                rescuer.release_finished(context, store)
            with self._contained("the pruning"):
                pruner.prune(context, store)

    def _note_unindexed(self, quiet: list[Record]) -> None:
        busy = self._unindexed | {
            Orphan(record.head.id, name, step_state.owner)
            for record in quiet
            for name, step_state in record.step_states.items()
            if step_state.status in records.BUSY
        }
        live = self.context.store.workers() if busy else {}
        self._unindexed = {one for one in busy if worker_of(one.owner) not in live}

    def _expire(self, quiet: list[Record]) -> None:
        context = self.context
        due = [(record, name) for record in quiet for name in expiry.overdue(context, record)]
        if not due:
            return
        with self._contained("the expired steps"):
            taken = expiry.at_workers(context, [record.row(name)["id"] for record, name in due])
            for record, name in due:
                if record.row(name)["id"] not in taken:
                    with self._contained(record.head.id):
                        expiry.end_overdue(context, context.store, record, name)

    def _reap(self, trusted: Callable[[], bool], stopping: Callable[[], bool]) -> None:
        context, store = self.context, self.context.store
        overdue = set(store.orphaned(10 * BATCH)) if trusted() else set()
        # The question itself may have waited out an outage.
        suspects = overdue | self._unindexed if trusted() else set()
        silent = {worker_of(one.owner) for one in suspects}
        dead = self._liveness.dead_among(silent) if self._liveness else silent
        if not trusted():
            return
        # Nobody else would reap the unanswered ones, since their holder is alive.
        found = suspects | context.unanswered
        self._first_seen = {one: at for one, at in self._first_seen.items() if one in found}
        by_run: dict[str, list[Orphan]] = defaultdict(list)
        for orphaned in found:
            by_run[orphaned.run].append(orphaned)
        for run, step_states in by_run.items():
            record = None
            for one in step_states:
                if stopping():
                    return
                with self._contained(run):
                    record = record or store.load(run)
                    if record and self._is_due(record, one, one in overdue, dead):
                        self._reap_one(record, one)
                    context.unanswered.discard(one)
                    if not (record and _still_holds(record, one)):
                        self._unindexed.discard(one)

    def _is_due(self, record: Record, orphaned: Orphan, overdue: bool, dead: set[str]) -> bool:
        if orphaned in self.context.unanswered:
            return True
        if not _still_holds(record, orphaned):
            return False
        row = record.row(orphaned.step_key)
        machinery = row.get("resumer") or row.get("publisher")
        # Taking these over early ends nothing, and their holders have no heartbeat.
        if not (overdue and (machinery or row.get("unsettled"))):
            if worker_of(orphaned.owner) not in dead:
                return False
        if machinery or self.context.task(row.get("task", "")):
            return True
        # A worker that has the task goes first, since it also has its errbacks and hooks.
        first_seen = self._first_seen.setdefault(orphaned, time.monotonic())
        return time.monotonic() - first_seen >= self.context.settings.lease / 3

    def _reap_one(self, record: Record, orphaned: Orphan) -> None:
        if not record.row(orphaned.step_key).get("resumer"):
            rescuer.reap(self.context, self.context.store, record, orphaned)
        else:
            resume.complete(self.context, self.context.store, record)

    @contextmanager
    def _contained(self, what: str) -> Iterator[None]:
        """One bad record must not stop the rest, nor fill the log."""
        try:
            yield
        except JournalUnavailable:
            raise
        except Exception as error:
            if time.monotonic() - self._complaints.get(what, -3600) >= 3600:
                if not endings.is_outage(error):
                    self._complaints[what] = time.monotonic()
                    logger.exception("Could not look after %s in the journal", what)
