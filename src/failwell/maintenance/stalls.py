"""A worker's watch over the runs whose steps wait in a queue."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import random

from celery import states
from celery.exceptions import WorkerLostError

from failwell.context import AppContext
from failwell.core import outcome
from failwell.core.attempts import changed
from failwell.core.records import Head, Record
from failwell.core.report.stall import is_stall_cause
from failwell.engine import finish, results
from failwell.engine.joining import unseen
from failwell.engine.stalls import judging, queues
from failwell.engine.stalls.queues import Lookout
from failwell.engine.step import orphans
from failwell.engine.step.conclusion import conclude
from failwell.maintenance import sweeper
from failwell.maintenance.complaints import Complaints
from failwell.retention.folding import STEPS_A_SECOND
from failwell.store.interface import CAUSE, Change

#: How many of a cause's runs are judged again in each interval; and in each round while they move.
SAMPLE, PAGE = 10, 500


class Watch:
    def __init__(self, context: AppContext, consumed: Callable[[], list[str]]) -> None:
        self._context, self._consumed = context, consumed
        self._complaints, self._roster = Complaints(), unseen.Roster()
        self._next_note = self._next_sample = 0.0
        self._noted: list[str] = []
        #: When each run that is never quiet is next worth reading.
        self._next_read: dict[str, float] = {}
        #: For each cause, how far the sampling has come; and those whose runs are moving.
        self._offsets: dict[str, int] = {}
        self._moving: set[str] = set()

    @property
    def _interval(self) -> float:
        return queues.interval(self._context) / 1000

    @contextmanager
    def round(self) -> Iterator[None]:
        consumed = self._consumed()
        if consumed != self._noted or time.monotonic() >= self._next_note:
            with self._complaints.about("this worker's queues"):
                queues.note_consumed(self._context, consumed)
                self._roster.update(Lookout(self._context).workers)
            self._noted, self._next_note = consumed, time.monotonic() + self._interval
        with Lookout(self._context) as self._lookout:
            yield

    def wants(self, head: Head) -> bool:
        """One branch may be stalled while another, or a chord's poll, keeps the run busy."""
        old = head.updated - head.created > self._interval * 1000
        return old and time.monotonic() >= self._next_read.get(head.id, 0)

    def judge(self, run: Record) -> int | None:
        """Returns the milliseconds within which the run must be swept again."""
        if len(self._next_read) > 10_000:
            self._next_read.clear()
        pause = max(self._interval, len(run.step_states) / STEPS_A_SECOND)
        self._next_read[run.head.id] = time.monotonic() + pause
        if unseen.settle(self._context, self._lookout, self._roster, run):
            return 1
        return self._judge(run)[0]

    def _judge(self, run: Record) -> tuple[int | None, bool]:
        """Also says whether it has joined or left a cause."""
        context = self._context
        found = judging.Judge(context, self._lookout, run).judge()
        moved = judging.note(context, run, found)
        if found.settled:
            finish.finish(context, context.store, run.head.id, run, settled=True)
        ends = {"elsewhere": _close_as_elsewhere, "expired": _end_as_expired}
        ended = [ends[fate](context, run, key) for key, fate in found.fates.items() if fate in ends]
        return (context.lease // 3 if any(ended) else found.pause), moved

    def revisit(self, stopping: Callable[[], bool]) -> None:
        """Stalled runs are seldom swept. If a few of a cause have moved, the rest may have too."""
        store, causes = self._context.store, self._moving
        if time.monotonic() >= self._next_sample:
            # The workers share this, so each does it the less often.
            turns = max(1, random() * len(self._lookout.workers))
            self._next_sample = time.monotonic() + self._interval * turns
            causes = {one.id for one in store.causes() if is_stall_cause(one.info)}
            self._offsets = {name: self._offsets.get(name, 0) for name in causes}
        moving, self._moving = self._moving, set()
        for cause in causes:
            size, offset = (PAGE, 0) if cause in moving else (SAMPLE, self._offsets[cause])
            heads = store.tagged([CAUSE + cause], limit=size, offset=offset)
            self._offsets[cause] = offset + size if len(heads) == size else 0
            for head in heads:
                if stopping():
                    return
                with self._complaints.about(head.id):
                    if self._has_moved(head):
                        self._moving.add(cause)

    def _has_moved(self, head: Head) -> bool:
        store = self._context.store
        if (run := store.load(head.id)) is None or run.head.state != "running":
            return False
        pause, moved = self._judge(run)
        if moved and pause is not None:
            store.update(head.id, Change(due=pause, if_running=True))
        return moved


def _close_as_elsewhere(context: AppContext, run: Record, step_key: str) -> bool:
    step = run.latest(step_key)
    # Any other state is that of a service that stores results, and so will store this one.
    untouched = (states.PENDING, states.RETRY if step.attempt_number else states.PENDING)
    if no_result := results.read(context, step.task, step.id).state in untouched:
        gap = (
            f"{step.task} went to another service, through the queue {step.destination!r}. No "
            "result is stored for it, so how it ended is not known."
        )
        if run.is_undoing:  # Neither the next undo nor ``rolled_back`` may rest on a guess.
            attempt = orphans.revive(context, run, step_key)
            ending = outcome.lost(WorkerLostError(gap))
            return orphans.take(attempt, "") and conclude(attempt, ending)
        sweeper.close_by_guess(context, run, changed(step, state="succeeded", gap=gap))
    return no_result


def _end_as_expired(context: AppContext, run: Record, step_key: str) -> bool:
    """For one that stores no result. Only workers with failwell could have run it, and none has."""
    attempt = orphans.revive(context, run, step_key)
    return orphans.take(attempt, "") and conclude(attempt, outcome.expired())
