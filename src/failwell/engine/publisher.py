"""The publisher of a group or chord, which keeps the run open until every member is out."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from failwell.context import AppContext
from failwell.core import causes, records
from failwell.core import ticket as tickets
from failwell.core.records import Row, dump
from failwell.core.redaction.redact import Redactor
from failwell.core.ticket import Ticket
from failwell.engine import finish
from failwell.engine.containment import Contained
from failwell.engine.sending import Outgoing, Parent, Sender, now, sender_for, sending_as
from failwell.errors import JournalUnavailable
from failwell.retention import pruner
from failwell.store.guard import Journal, send
from failwell.store.interface import Claim, Close, Write, key

#: In seconds. A publisher that is silent for longer counts as dead.
LEASE = 60


class Publisher(Parent):
    def __init__(self, outer: Sender) -> None:
        super().__init__(outer.context, outer.new_run(), outer.context.temporary_owner())
        self.parent = outer.parent
        self.row: Row = {"id": self.ticket.run, "task": "celery.group", "publisher": True}
        self.groups: dict[str, None] = {}
        self.claim: Claim | None = None
        self.recorded = False
        self.renewed = 0.0

    def covers(self, canvas: Any, options: dict[str, Any]) -> bool:
        return True

    def ticket_for(self, message: Outgoing) -> Ticket:
        self._hold()
        if group := message.headers.get("group"):
            self.groups[key(str(group))] = None
        flags = tickets.PLAN + ("" if self.recorded else tickets.UNTRACKED)
        return self.child(message, self.ticket.step_key, flags, parent=self.parent)

    def _hold(self) -> None:
        journal, ticket = self.context.journal, self.ticket
        if journal is None or time.monotonic() - self.renewed < LEASE / 6:
            return
        self.renewed = time.monotonic()
        if self.recorded:
            renew = (ticket.run, ticket.step_key, 0, self.owner, LEASE * 1000)
            with journal.in_background():
                journal.ask(lambda store: store.begin_ending(*renew))
            return
        self.row["start"] = now()
        row = dump(self.row | {"state": "running"})
        self.claim = claim = Claim(
            ticket.run, ticket.step_key, 0, self.owner, row, lease=LEASE * 1000
        )
        if self.parent:
            claim.fields["parent"] = self.parent
        self.recorded = journal.ask(lambda store: store.claim(claim)) is not None

    def close(self, error: Exception | None) -> None:
        journal, ticket = self.context.journal, self.ticket
        if journal is None or self.claim is None:
            return
        row = self.row | {"state": "succeeded", "end": now()}
        close = Close(ticket.run, ticket.step_key, 0, self.owner, "", children=self.children)
        close.ids, close.blobs = [*self.child_ids, *self.groups], self.blobs
        close.finish_by = self.finish_by
        if error is not None:
            redactor = Redactor(self.context.settings.redact)
            described = causes.describe(error, "", redactor, trace=causes.format_traceback(error))
            note = "Sending the workflow failed part-way; the members already sent still run."
            row |= {"state": "failed", "error": vars(described), "notes": [note]}
            close.finish_by, close.fields["broken"] = max(self.finish_by, records.FINISH), "{}"
        close.row = dump(row)
        writes: list[Write] = [close] if self.recorded else [self.claim, close]
        must_finish = journal.ask(lambda store: send(store, writes))
        if must_finish is None:
            journal.keep(writes)
            _replay_when_back(journal)
        elif error is not None and not self.children:
            journal.ask(lambda store: store.drop(ticket.run))
        elif must_finish:
            journal.ask(lambda store: finish.finish(self.context, store, ticket.run))
        else:
            with journal.in_background():
                journal.ask(lambda store: pruner.prune_unattended(self.context, store))


def _replay_when_back(journal: Journal) -> None:
    """Only workers replay by themselves, and this host may have none."""

    def replay() -> None:
        while True:
            time.sleep(1)
            with suppress(JournalUnavailable):
                if journal.ask(lambda store: store.now(), probe=True):
                    if journal.replay():
                        return

    name = f"failwell_replay_{id(journal)}"
    if all(thread.name != name for thread in threading.enumerate()):
        threading.Thread(target=replay, name=name, daemon=True).start()


@contextmanager
def publishing(context: AppContext, canvas: Any, options: dict[str, Any]) -> Iterator[None]:
    """Makes one run of all the messages that a group or chord sends."""
    outer = sender_for(context)
    covered = False
    with Contained("find the run of", canvas.task, canvas.id):
        covered = outer.covers(canvas, options)
    if covered:
        with outer.handing_on():
            yield
        return
    publisher = Publisher(outer)
    ending = Contained("record the sending of", canvas.task, publisher.ticket.run)
    try:
        with sending_as(publisher):
            yield
    except Exception as error:
        with ending:
            publisher.close(error)
        raise
    with ending:
        publisher.close(None)
