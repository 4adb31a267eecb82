"""Gives each published message its ticket: a place in its sender's run, or a run of its own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from failwell.context import AppContext
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.canvas import UNLOCK
from failwell.core.message import Message
from failwell.core.records import Row, dump
from failwell.core.ticket import Ticket, digest, fresh
from failwell.engine import saving
from failwell.store.interface import key


@dataclass
class Outgoing:
    id: str
    task: str
    headers: dict[str, Any]
    #: The chain, callbacks, errbacks and chord that it carries.
    embed: dict[str, Any]
    #: Its task, args and kwargs.
    call: dict[str, Any]
    #: Builds the message; given only if the broker may drop it when it expires.
    perishable: Callable[[], Message] | None = None


_FLAGS = {
    "linked": tickets.LINKED,
    "own_repr": tickets.OWN_REPR,
    "redo": tickets.REDO,
    "reused": tickets.REUSED,
}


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
        return Ticket(
            tickets.run_id(*self.seed), step_key, 0, fresh(4), "", tickets.PLAN, self.parent
        )

    def ticket_for(self, message: Outgoing) -> Ticket:
        return self.new_run()

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        """Called once the broker has the message."""

    def lose_track(self, step_id: str) -> None:
        """Called in place of ``sent`` if the message could not be given a ticket, or be noted."""

    def covers(self, canvas: Any, options: dict[str, Any]) -> bool:
        """Whether a group or chord that is about to be sent belongs to this sender's run."""
        return False

    @contextmanager
    def handing_on(self) -> Iterator[None]:
        """While a canvas that this sender covers is sent."""
        yield


class Parent(Sender):
    """A sender that holds a token, and opens its children's tokens when it closes its own."""

    def __init__(self, context: AppContext, ticket: Ticket, owner: str) -> None:
        super().__init__(context, ticket.run)
        self.ticket, self.owner = ticket, owner
        self.children: dict[str, str] = {}
        self.child_ids: list[str] = []
        self.blobs: dict[str, bytes] = {}
        self.finish_by = records.SWEEP if tickets.UNTRACKED in ticket.flags else records.CLEAN
        self._sends: dict[str, int] = {}

    def lose_track(self, step_id: str) -> None:
        self.finish_by = records.SWEEP

    def child(self, message: Outgoing, seed: object, flags: str, **more: Any) -> Ticket:
        own = self.ticket
        # Celery gives these a new id each time that they are sent.
        unfrozen = tickets.LINKED in flags or message.task == UNLOCK
        name = message.task if unfrozen else message.id
        self._sends[name] = count = self._sends.get(name, 0) + 1
        step_key = digest(seed, name, count)
        flags += "".join(flag for flag in tickets.INHERITED if flag in own.flags)
        more.setdefault("sender", own.key)
        more.update(flags=flags, resumed=own.resumed, position=len(self.children))
        return Ticket(own.run, step_key, 0, fresh(4), **more)

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        if ticket.run != self.ticket.run or ticket.step_key == self.ticket.step_key:
            return
        task = self.context.task(message.task)
        if task is not None and not hasattr(task, "failwell_base"):
            return  # It has its own Strategy, so no worker would close its token.
        row = first_row(ticket, message.id, message.task, message.headers, message.embed)
        # The token first: it keeps the run open even if the message cannot be saved.
        self.children[ticket.step_key] = dump(row | {"state": "queued"})
        if tickets.PLAN in ticket.flags or len(self.children) > 1:
            self.child_ids.append(key(message.id))
        if message.perishable:
            row["expires"] = message.headers.get("expires")
            request = message.embed | {"task": message.task}
            saved, remarks = saving.message_to_keep(self.context, message.perishable(), request)
            self.blobs[records.MESSAGE + ticket.step_key] = saved
            self.children[ticket.step_key] = dump(row | remarks | {"state": "queued"})


def first_row(ticket: Ticket, step_id: str, task: str, headers: Any, embed: Any) -> Row:
    """What a message says about its step."""
    row: Row = {"id": step_id, "task": task}
    if ticket.sender:
        row["sender"] = ticket.sender
    if ticket.attempt_number:
        row["turn"] = ticket.attempt_number
    if ticket.position:
        row["n"] = ticket.position
    if group := headers.get("group"):
        row["seat" if embed.get("chord") else "group"] = str(group)
    if depth := headers.get("replaced_task_nesting"):
        row["depth"] = int(depth)
    if eta := headers.get("eta"):
        row["eta"] = eta
    if ticket.join:
        row["join"] = ticket.join
    if ticket.flags:
        row.update({name: True for name, flag in _FLAGS.items() if flag in ticket.flags})
    return row


def flags_of(row: Row) -> str:
    """The flags that a step's ticket had, as far as they hold for its later turns too."""
    return "".join(flag for name, flag in _FLAGS.items() if row.get(name) and name != "redo")


current: ContextVar[Sender | None] = ContextVar("failwell_sender", default=None)


def sender_for(context: AppContext) -> Sender:
    """A task of one app that publishes through another starts a run of that other app."""
    sender = current.get()
    if sender and sender.context is context:
        return sender
    # A spawned pool process has the app twice: the worker's copy, and the one that tasks import.
    same = sender and sender.context.spawned and sender.context.namespace == context.namespace
    return sender if sender and same else Sender(context)


@contextmanager
def sending_as(sender: Sender | None) -> Iterator[None]:
    reset = current.set(sender)
    try:
        yield
    finally:
        current.reset(reset)
