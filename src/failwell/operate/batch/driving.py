"""Carries a batch on, a moment at a time: it acts on the next runs, and sees how earlier ones end.

Whoever began a batch drives it. If that process goes, its lease runs out, and a worker takes the
batch up as a job; so does a dashboard, since there may be no worker. A run's history names the
batch that acted on it, so the runs that a dead driver had in hand are not acted on twice.
"""

import json
import random
import time
from collections.abc import Callable
from contextlib import suppress

from failwell.context import AppContext
from failwell.core.payloads import MissingKey
from failwell.core.records import ERASED, Head
from failwell.core.redaction.redact import Redactor, one_line
from failwell.core.report import audit
from failwell.core.report.history import DAMAGE
from failwell.engine import jobs
from failwell.errors import JournalUnavailable
from failwell.operate import bulk
from failwell.operate.batch import record, steering
from failwell.operate.batch.record import FAILED, RUNNING, STALLED, TRIAL, Batch
from failwell.operate.bulk import Receipt

# In milliseconds.
_SLICE, _LOOK_EVERY = 250, 200
#: Runs that are merely slow, or behind a backlog, hold the rest back for no longer than this.
PATIENCE = 5 * 60_000

_IN_HAND, _LOOKED_AT, _REASONS = 200, 250, 20
MARKS = {"skipped": record.SKIPPED, "refused": record.REFUSED, "unconfirmed": record.UNCONFIRMED}
_WANTED = {"resume": ("succeeded", "rolled_back"), "roll back": ("rolled_back",)}


class Driver:
    def __init__(
        self,
        context: AppContext,
        id: str,
        owner: str,
        on_receipt: Callable[[Receipt], object] = bool,
    ) -> None:
        self.context, self.id, self.owner, self._on_receipt = context, id, owner, on_receipt
        #: What made it stop the batch.
        self.outage: Exception | None = None
        #: Of the runs that it has come to in this turn, by position.
        self._marks: dict[int, str] = {}
        self._now, self._since = 0, 0.0

    def advance(self) -> int | None:
        """Gives the milliseconds until there may be more to do, or ``None`` at the end."""
        store = self.context.store
        self._now, self._since = store.now(), time.monotonic()
        self._marks = {}
        if not (batch := record.change(store, self.id, self._take)):
            if (batch := record.read(store, self.id)) and not batch.ended:
                return _LOOK_EVERY
            record.close(store, self.id)
            return None
        if batch.in_hand:
            (self._act if batch.is_acting else self._recount)(batch)
        moved = bool(self._marks)
        self._follow(batch)
        self._judge(batch)
        saved = record.change(store, self.id, lambda one: one.take_progress(batch, self._clock()))
        if not saved:
            return _LOOK_EVERY
        if saved.ended:
            record.shrink(store, saved)
            record.close(store, self.id)
            return None
        return 0 if moved else _LOOK_EVERY

    def let_go(self) -> None:
        """Leaves it to whoever comes first."""
        record.change(self.context.store, self.id, lambda one: one.release(self.owner))
        self.context.store.swap_memos([jobs.put_off(steering.job_of(self.id), 0)])

    def _clock(self) -> int:
        return self._now + int((time.monotonic() - self._since) * 1000)

    def _take(self, batch: Batch) -> bool:
        if batch.ended or (batch.owner != self.owner and self._now < batch.held_until):
            return False
        if not batch.ready and batch.owner != self.owner:
            batch.stop("Its process died before it began.")
        if batch.owner != self.owner or batch.held_until - self._now < jobs.LEASE * 3 // 4:
            batch.hold(self.owner, self._now + jobs.LEASE)
        if batch.ready and batch.is_acting and not batch.in_hand and self._may_act(batch):
            batch.take_in_hand(_IN_HAND)
        return True

    def _may_act(self, batch: Batch) -> bool:
        impatient = batch.on_hold and self._now - batch.on_hold > PATIENCE
        return batch.next_at - self._now < _SLICE and bool(impatient or not is_on_trial(batch))

    def _act(self, batch: Batch) -> None:
        context, trial = self.context, batch.trial
        room = TRIAL - len(trial) if trial is not None and len(trial) < TRIAL else batch.total
        if trial and set(trial) - {RUNNING, STALLED, FAILED}:
            room = batch.total
        try:
            action = steering.action_of(context, batch)
        except MissingKey as error:
            batch.stop(f"The process that took it over cannot read its corrections. {error}")
            return
        runs = record.runs_at(context.store, self.id, range(batch.handled, batch.in_hand))
        if batch.handled not in runs:
            batch.stop("The journal has lost the list of its runs.")
            return
        until = self._now + _SLICE
        for at, run in runs.items():
            if not room or max(batch.next_at, self._clock() if self._marks else 0) > until:
                break
            time.sleep(max(0, batch.next_at - self._clock()) / 1000)
            began = self._clock()
            try:
                receipt = bulk.apply(context, action, run)
            except JournalUnavailable:
                raise
            except Exception as error:
                # Every other run would meet the same outage.
                self.outage, why = error, Redactor().scrub(one_line(error))
                batch.stop(f"A server is unreachable: {why}")
                self._recount(batch)
                break
            self._note(batch, at, receipt)
            if receipt.result in ("done", "unconfirmed"):
                room -= 1
                batch.note_acted(began)
        batch.mark(self._marks)

    def _recount(self, batch: Batch) -> None:
        """It has stopped with runs in hand, and only they can say whether they were acted on."""
        store, start = self.context.store, batch.handled + len(self._marks)
        for at, run in record.runs_at(store, self.id, range(start, batch.in_hand)).items():
            if (found := store.load(run)) and self.id in audit.action_ids(found):
                self._note(batch, at, Receipt(run, "done"))
        batch.mark(self._marks)

    def _note(self, batch: Batch, at: int, receipt: Receipt) -> None:
        goes_on = batch.verb in bulk.GOES_ON
        mark = self._marks[at] = MARKS.get(receipt.result, RUNNING if goes_on else record.DONE)
        if receipt.result != "done" and sum(one[1] == mark for one in batch.reasons) < _REASONS:
            batch.reasons.append([receipt.id, mark, Redactor().scrub(receipt.reason)[:500]])
        self._on_receipt(receipt)

    def _follow(self, batch: Batch) -> None:
        """The oldest will end first, as a rule. Others get their turn in case those never do."""
        store, out = self.context.store, batch.positions(RUNNING, STALLED)
        later = out[_LOOKED_AT:]
        start = random.randrange(max(1, len(later) - _LOOKED_AT + 1))
        chosen = out[:_LOOKED_AT] + later[start : start + _LOOKED_AT]
        runs = record.runs_at(store, self.id, chosen)
        heads = {head.id: head for head in store.heads([*runs.values()])} if runs else {}
        found = {at: heads.get(runs.get(at, "")) for at in chosen}
        batch.mark({at: mark_of(batch.verb, one, batch.as_before) for at, one in found.items()})

    def _judge(self, batch: Batch) -> None:
        if batch.is_acting and batch.trial == FAILED * TRIAL:
            batch.stop(f"Its first {TRIAL} runs have all failed again.")
        batch.note_on_hold(is_on_trial(batch) and bool(self.context.store.workers()), self._now)


def is_on_trial(batch: Batch) -> bool:
    """Its first runs have gone, and none has yet shown that the rest would do any better."""
    trial = batch.trial or ""
    return batch.is_acting and len(trial) == TRIAL and set(trial) <= {RUNNING, STALLED, FAILED}


def mark_of(verb: bulk.Verb, head: Head | None, as_before: str = "") -> str:
    if head is None or head.state == ERASED:
        return record.GONE
    if head.state == "running":
        return STALLED if _is_stalled(head) else RUNNING
    if verb == "cancel":
        return record.DONE if head.state == "cancelled" else record.OTHER
    if head.state in _WANTED[verb]:
        return record.DONE
    return FAILED if head.state in ("failed", as_before) else record.OTHER


def _is_stalled(head: Head) -> bool:
    """A resumed run still has the summary of its last ending. Only a stall writes another."""
    with suppress(*DAMAGE):
        return bool(json.loads(head.summary)["state"] == "running")
    return False


def as_a_job(context: AppContext, job: jobs.Job) -> None:
    """For a worker. The job lasts until the batch is dropped."""
    store = context.store
    if (batch := record.read(store, job.name)) and not batch.ended:
        left = batch.held_until - store.now()
        if batch.owner != context.worker.id and left > 0:
            raise jobs.NotYet(left)
        raise jobs.NotYet(Driver(context, job.name, context.worker.id).advance() or 0)
    record.close(store, job.name)
    if batch and (left := batch.ended + record.KEPT - store.now()) > 0:
        raise jobs.NotYet(left)
    record.drop(store, job.name)
