"""A run is in the journal, and publishing it has failed: all of it goes, or none.

A run that nobody has touched is withdrawn. Its sender is fenced, so a message that the broker took
without saying so is refused, and its key is free again. Once a worker has taken a step, or another
``start`` has been given its result, the run has to go on, and a worker sends what is left.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

from kombu.messaging import Producer

from failwell.adapters.brokers.republishing import republish
from failwell.adapters.outages import is_outage
from failwell.context import AppContext
from failwell.core import outcome, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord
from failwell.core.message import moment
from failwell.core.records import Record, StepState
from failwell.core.step import Start
from failwell.engine import jobs
from failwell.engine.containment import Contained
from failwell.engine.jobs import Job
from failwell.engine.start.starter import Starter
from failwell.engine.step import orphans
from failwell.errors import FailwellError, JournalUnavailable
from failwell.retention import eviction
from failwell.store.interface import Change, MemoMoved, Swap

#: A run's version as ``start`` writes it.
UNTOUCHED = 1
#: In seconds.
_TRY_EVERY = 0.25


@dataclass(frozen=True)
class Unsent:
    context: AppContext
    run: str
    sender: str
    #: The position of the message that failed. The broker may have it all the same.
    first: int
    ids: list[str]
    memos: Sequence[Swap]
    #: The broker has one of its steps for certain.
    has_sent: bool

    @classmethod
    def of(cls, starter: Starter, event: Start) -> "Unsent":
        step = (event.run, event.step_key, starter.count_sent)
        return cls(starter.context, *step, event.ids, event.memos, starter.has_sent)


#: By process, since a fork has no thread for its parent's. There is a thread for each entry.
_waiting: dict[int, deque[Unsent]] = {}
_lock = threading.Lock()


def settle(unsent: Unsent) -> bool:
    """True if the whole run goes on. If the journal is away too, this is done when it is back."""
    try:
        return _settle(unsent, may_withdraw=True)
    except JournalUnavailable:
        settle_later(unsent)
        return False


def settle_later(unsent: Unsent) -> None:
    with _lock:
        first = os.getpid() not in _waiting
        _waiting.setdefault(os.getpid(), deque(maxlen=10_000)).append(unsent)
    # Not under the lock: this yields to other greenlets, and the lock may be a native one.
    if first:
        threading.Thread(target=_settle_waiting, name="failwell_unsent", daemon=True).start()


def _settle_waiting() -> None:
    while True:
        time.sleep(_TRY_EVERY)
        away, own = set[AppContext](), _waiting[os.getpid()]
        for unsent in [own.popleft() for _ in range(len(own))]:
            if unsent.context in away or not _try(unsent):
                away.add(unsent.context)
                own.append(unsent)
        with _lock:
            if not own:
                del _waiting[os.getpid()]
                return


def _try(unsent: Unsent) -> bool:
    with Contained("take back", "run", unsent.run):
        try:
            # In the outage, a worker may have run what was sent with no way to say so.
            _settle(unsent, may_withdraw=not unsent.has_sent)
        except JournalUnavailable:
            return False
    return True


def _settle(unsent: Unsent, may_withdraw: bool) -> bool:
    store = unsent.context.store
    if (record := store.load(unsent.run)) is None:
        return False
    if may_withdraw and record.version == UNTOUCHED and _withdraw(unsent, record):
        return False
    job = Job(unsent.run, "send", f"{unsent.sender}:{unsent.first}")
    store.swap_memos([jobs.timed(job, 0)])
    rest = _rest(record, job)
    return all(records.MESSAGE + one.step_key in record.blobs and not one.unsaved for one in rest)


def _rest(run: Record, job: Job) -> list[AttemptRecord]:
    sender, _, first = job.name.partition(":")
    queued = (step for state, step in run.open_attempts() if state == StepState())
    rest = [step for step in queued if step.sender_key == sender and step.position >= int(first)]
    return sorted(rest, key=lambda step: step.position)


def _withdraw(unsent: Unsent, record: Record) -> bool:
    context, store, owner = unsent.context, unsent.context.store, AppContext.temporary_owner()
    change = Change(
        state="cancelled",
        step_states=dict.fromkeys(record.step_states, StepState(0, records.CLOSED, owner)),
        fields={f"{records.FENCE}{unsent.sender}:0": owner, records.KEY: None, records.HOLD: None},
        blobs=dict.fromkeys(record.blobs),
        forget_ids=unsent.ids,
        due=-1,
        memos=[memo._replace(old=memo.new, new=memo.old) for memo in unsent.memos],
    )
    try:
        if store.update(unsent.run, change, UNTOUCHED) is None:
            return False
    except MemoMoved:
        return False
    # An older worker would see no tombstone, and needs the record to refuse a message.
    with suppress(JournalUnavailable):
        if eviction.all_upgraded(store) and (withdrawn := store.load(unsent.run)):
            eviction.give_up(context, store, withdrawn)
    return True


def send_rest(context: AppContext, run: Record, job: Job) -> None:
    """An outage leaves the job due. A message that is sent twice on the way runs once."""
    with context.app.producer_or_acquire() as producer:
        for step in _rest(run, job):
            _send(context, run, step.step_key, producer)


def _send(context: AppContext, run: Record, step_key: str, producer: Producer) -> None:
    attempt = orphans.revive(context, run, step_key, claimed=False)
    record, message, own = attempt.record, attempt.delivery.message, attempt.delivery.ticket
    ticket = own._replace(
        nonce=tickets.fresh(4), flags=own.flags + tickets.PLAN, position=record.position
    )
    if record.unsaved or record.unreadable:
        why = "The broker did not take its message, and the journal has no copy to send."
        ending = outcome.failed(FailwellError(why))
    elif (moment(record.expires) or inf) <= time.time():
        ending = outcome.expired()
    else:
        try:
            republish(context.app, producer, message, ticket, context.namespace)
            return
        except Exception as error:
            if is_outage(error):
                raise
            ending = outcome.failed(error)
    orphans.end_unstarted(attempt, replace(ending, allowable=False))
