"""Gives each published message its ticket: a place in its sender's run, or a run of its own."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from celery.canvas import Signature

from failwell.adapters.brokers.recording import Recorder, queue_of
from failwell.context import AppContext
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import UNLOCK, Request
from failwell.core.marks import UNDO
from failwell.core.ticket import Ticket, digest, fresh
from failwell.engine import saving
from failwell.retention import eviction
from failwell.store.interface import key

#: In bytes: how much of its messages a sender keeps before it asks the journal for its room; and
#: the most that it keeps, since they go in one write.
_UNASKED, _MOST_KEPT = 1024**2, 32 * 1024**2


@dataclass
class Outgoing:
    id: str
    task: str
    headers: dict[str, Any]
    #: The chain, callbacks, errbacks and chord that it carries.
    embed: dict[str, Any]
    #: Its task, args and kwargs.
    call: Request
    #: Has it as the broker got it, once it is sent.
    recorder: Recorder | None = None


def now() -> int:
    return int(time.time() * 1000)


class Sender:
    """Whatever is publishing just now. This one starts a new run with each message."""

    def __init__(
        self, context: AppContext, parent: str = "", seed: tuple[object, ...] = ()
    ) -> None:
        self.context = context
        #: The run that any new run remembers as its parent.
        self.parent = parent
        #: With a seed, sending twice starts the same run twice, and one copy is dropped.
        self.seed = seed

    def new_run(self) -> Ticket:
        step_key = digest(*self.seed) if self.seed else fresh()
        run = tickets.run_id(*self.seed)
        return Ticket(run, step_key, 0, fresh(4), "", tickets.PLAN, self.parent)

    def ticket_for(self, message: Outgoing) -> Ticket:
        return self.new_run()

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        """Called once the broker has the message."""

    def lose_track(self, step_id: str) -> None:
        """Called in place of ``sent`` if the message could not be given a ticket, or be noted."""

    def covers(self, canvas: Signature, options: Request) -> bool:
        """Whether a group or chord that is about to be sent belongs to this sender's run."""
        return False

    def handing_on(self) -> AbstractContextManager[None]:
        """While a canvas that this sender covers is sent."""
        return nullcontext()


class Children:
    """The steps that a sender has published into its own run. Its close opens them."""

    def __init__(self, context: AppContext, ticket: Ticket) -> None:
        self._context, self._ticket = context, ticket
        #: The stored record of each, by its step key.
        self.records: dict[str, str] = {}
        self.ids: list[str] = []
        #: Their messages, by the names of their blobs, in case the broker loses one.
        self.messages: dict[str, bytes] = {}
        self._kept = 0
        self._sends: dict[str, int] = {}

    def ticket_for(
        self,
        message: Outgoing,
        seed: object,
        flags: str,
        sender: str,
        parent: str = "",
        skip: str = "",
        join: str = "",
    ) -> Ticket:
        own = self._ticket
        # Celery gives these a new id each time that they are sent.
        unfrozen = tickets.LINKED in flags or message.task == UNLOCK
        name = message.task if unfrozen else message.id
        self._sends[name] = count = self._sends.get(name, 0) + 1
        flags += tickets.inherited(own.flags)
        step_key, position = digest(seed, name, count), len(self.records)
        return Ticket(
            own.run, step_key, 0, fresh(4), sender, flags, parent, own.resumed, skip, join, position
        )

    def add(self, ticket: Ticket, message: Outgoing) -> None:
        task = self._context.task(message.task)
        if task is not None and not hasattr(task, "failwell_base"):
            return  # It has its own Strategy, so no worker would close it.
        record = first_record(ticket, message.id, message.task, message.headers, message.embed)
        if tickets.PLAN in ticket.flags or self.records:
            self.ids.append(key(message.id))
        try:
            record = self.keep(ticket, message, record)
        finally:  # It keeps the run open even if the message cannot be saved.
            self.records[ticket.step_key] = record.dump()

    def keep(self, ticket: Ticket, message: Outgoing, record: AttemptRecord) -> AttemptRecord:
        """Saves a message that has been sent. Returns its record, with where it went."""
        context = self._context
        published = message.recorder.message() if message.recorder and context.journal else None
        if published is None:
            return record
        destination, expires = queue_of(context.app, published), message.headers.get("expires")
        record = changed(record, destination=destination, expires=expires or "")
        if self._kept > _UNASKED and self._kept > self._room:
            return record
        if message.embed is message.headers:
            published = published.in_protocol_2({published.content_type})
        request = {**message.call, **message.embed}
        saved, record = saving.keep_message(
            context, published, request, record, as_sender=True, flags=ticket.flags
        )
        self.messages[records.MESSAGE + ticket.step_key] = saved
        self._kept += len(saved)
        return record

    @cached_property
    def _room(self) -> int:
        journal = self._context.journal
        usage = journal.ask(lambda store: store.usage()) if journal else None
        if usage is None:
            return 0
        if usage.maxmemory is None:
            return _MOST_KEPT
        budget = self._context.settings.byte_budget(usage.maxmemory)
        return min(_MOST_KEPT, int(eviction.FOR_SUCCESSES * budget) - usage.bytes)


def first_record(
    ticket: Ticket, step_id: str, task: str, headers: Request, embed: Request
) -> AttemptRecord:
    """What a message says about its step."""
    group, in_chord, flags = str(headers.get("group") or ""), embed.get("chord"), ticket.flags
    return AttemptRecord(
        id=step_id,
        task=task,
        state="queued",
        sender=ticket.sender,
        attempt_number=ticket.attempt_number,
        position=ticket.position,
        chord=group if in_chord else "",
        group="" if in_chord else group,
        join=ticket.join,
        depth=int(headers.get("replaced_task_nesting") or 0),
        eta=headers.get("eta") or "",
        skip=ticket.skip,
        undo=("auto" if tickets.ROLL_BACK in flags else "asked") if embed.get(UNDO) else "",
        linked=tickets.LINKED in flags,
        masked_repr=tickets.OWN_REPR in flags,
        redo=tickets.REDO in flags,
        ids_reused=tickets.REUSED in flags,
    )


def flags_of(record: AttemptRecord) -> str:
    """The flags that a step's ticket had, as far as they hold for its later attempts too."""
    return (
        # If no worker has seen it, nobody may have told the journal what follows it.
        tickets.PLAN * (record.state == "queued" and not record.attempt_number)
        + tickets.LINKED * record.linked
        + tickets.OWN_REPR * record.masked_repr
        + tickets.REUSED * record.ids_reused
    )


current: ContextVar[Sender | None] = ContextVar("failwell_sender", default=None)


def sender_for(context: AppContext) -> Sender:
    """A task of one app that publishes through another starts a run of that other app."""
    sender = current.get()
    if sender and sender.context is context:
        return sender
    # A spawned pool process has the app twice: the worker's copy, and the one that tasks import.
    same = (
        sender and sender.context.worker.spawned and sender.context.namespace == context.namespace
    )
    return sender if sender and same else Sender(context)


@contextmanager
def sending_as(sender: Sender | None) -> Iterator[None]:
    reset = current.set(sender)
    try:
        yield
    finally:
        current.reset(reset)
