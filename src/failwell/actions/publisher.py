"""The publisher of a group or chord, which keeps the run open until every member is out."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from failwell.actions import finish, prune
from failwell.actions.containment import Contained
from failwell.actions.sending import Outgoing, Parent, Sender, now, sender_for, sending_as
from failwell.actions.site import Site
from failwell.errors import JournalUnavailable
from failwell.journal.guarded import Journal, send
from failwell.journal.store import Claim, Close, Write, key
from failwell.model import causes, records
from failwell.model import ticket as tickets
from failwell.model.records import Row, dump
from failwell.model.redact import Redactor
from failwell.model.ticket import Ticket

#: In seconds. A publisher that is silent for longer counts as dead.
LEASE = 60


class Publisher(Parent):
    def __init__(self, outer: Sender) -> None:
        super().__init__(outer.site, outer.new_run(), outer.site.passing_holder())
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
        flags = tickets.PLAN + ("" if self.recorded else tickets.LOOSE)
        return self.child(message, self.ticket.token, flags, parent=self.parent)

    def _hold(self) -> None:
        journal, ticket = self.site.journal, self.ticket
        if journal is None or time.monotonic() - self.renewed < LEASE / 6:
            return
        self.renewed = time.monotonic()
        if self.recorded:
            renew = (ticket.run, ticket.token, 0, self.holder, LEASE * 1000)
            with journal.in_background():
                journal.ask(lambda store: store.seize(*renew))
            return
        self.row["start"] = now()
        row = dump(self.row | {"state": "running"})
        self.claim = claim = Claim(
            ticket.run, ticket.token, 0, self.holder, row, lease=LEASE * 1000
        )
        if self.parent:
            claim.fields["parent"] = self.parent
        self.recorded = journal.ask(lambda store: store.claim(claim)) is not None

    def close(self, error: Exception | None) -> None:
        journal, ticket = self.site.journal, self.ticket
        if journal is None or self.claim is None:
            return
        row = self.row | {"state": "succeeded", "end": now()}
        close = Close(ticket.run, ticket.token, 0, self.holder, "", children=self.children)
        close.ids, close.blobs = [*self.child_ids, *self.groups], self.blobs
        close.care = self.care
        if error is not None:
            redactor = Redactor(self.site.settings.redact)
            described = causes.describe(error, "", redactor, trace=causes.format_traceback(error))
            note = "Sending the workflow failed part-way; the members already sent still run."
            row |= {"state": "failed", "error": vars(described), "notes": [note]}
            close.care, close.fields["broken"] = max(self.care, records.FINISH), "{}"
        close.row = dump(row)
        writes: list[Write] = [close] if self.recorded else [self.claim, close]
        must_finish = journal.ask(lambda store: send(store, writes))
        if must_finish is None:
            journal.keep(writes)
            _replay_when_back(journal)
        elif error is not None and not self.children:
            journal.ask(lambda store: store.drop(ticket.run))
        elif must_finish:
            journal.ask(lambda store: finish.finish(self.site, store, ticket.run))
        else:
            with journal.in_background():
                journal.ask(lambda store: prune.prune_unattended(self.site, store))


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
def publishing(site: Site, canvas: Any, options: dict[str, Any]) -> Iterator[None]:
    """Makes one run of all the messages that a group or chord sends."""
    outer = sender_for(site)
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
