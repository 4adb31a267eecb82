"""The publisher of a group or chord, which keeps the run open until every member is out."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from celery.canvas import Signature

from failwell.context import AppContext
from failwell.core import causes, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import Request
from failwell.core.redaction.redact import Redactor
from failwell.core.ticket import Ticket
from failwell.engine import finish
from failwell.engine.containment import Contained
from failwell.engine.joining import will
from failwell.engine.joining.pulse import Pulse
from failwell.engine.sending import Children, Outgoing, Sender, now, sender_for, sending_as
from failwell.errors import JournalUnavailable
from failwell.retention import pruner
from failwell.settings import BEATS_PER_LEASE
from failwell.store.guard import Journal, send
from failwell.store.interface import Change, Claim, Close, Store, Verdict, Write, key

SILENT = "Its publisher went silent; members may be missing."


class Publisher(Sender):
    def __init__(self, outer: Sender, workflow: Signature, options: Request) -> None:
        super().__init__(outer.context, outer.parent)
        self.ticket = ticket = outer.new_run()
        self._step = (ticket.run, ticket.step_key, 0, self.context.temporary_owner())
        self._record = AttemptRecord(id=ticket.run, task="celery.group", is_publisher=True)
        self._children = Children(self.context, ticket)
        self._groups: dict[str, None] = {}
        self._finish_by = records.CLEAN
        self._claim: Claim | None = None
        self._recorded = False
        self._renewed = 0.0
        self._workflow = workflow
        self._census = will.census(self.context, workflow, options)
        self._fields = {"parent": self.parent} if self.parent else {}
        self._pulse = Pulse(self.context, records.worker_of(self._step[-1]), self._beat)

    def covers(self, canvas: Signature, options: Request) -> bool:
        return True

    def ticket_for(self, message: Outgoing) -> Ticket:
        self._count(message)
        self._hold(message)
        if group := message.headers.get("group"):
            self._groups[key(str(group))] = None
        own, flags = self.ticket, tickets.PLAN + ("" if self._recorded else tickets.UNTRACKED)
        return self._children.ticket_for(message, own.step_key, flags, own.key, self.parent)

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        self._children.add(ticket, message)

    def lose_track(self, step_id: str) -> None:
        self._finish_by = records.SWEEP

    def _count(self, message: Outgoing) -> None:
        """Before the last member is sent, so that the journal can tell whether it has them all."""
        with Contained("count the members with", message.task, message.id):
            if (journal := self.context.journal) and (members := next(self._census, "")):
                self._fields[records.MEMBERS] = members
                if self._recorded:
                    change = Change(fields={records.MEMBERS: members})
                    journal.ask(lambda store: store.update(self.ticket.run, change))

    def _hold(self, message: Outgoing) -> None:
        context, journal = self.context, self.context.journal
        pause = context.settings.lease / BEATS_PER_LEASE
        if journal is None or time.monotonic() - self._renewed < pause:
            return
        self._renewed = time.monotonic()
        if self._recorded:
            with journal.in_background():
                journal.ask(self._renew)  # Some servers run no thread of ours.
            return
        self._claim = claim = self._claim or self._build_claim(message)
        self._recorded = journal.ask(lambda store: store.claim(claim)) is not None
        if self._recorded:
            with Contained("keep alive the publisher of", message.task, message.id):
                self._pulse.start()

    def _build_claim(self, first: Outgoing) -> Claim:
        record, saved, ids = changed(self._record, start=now(), state="running"), b"", list[str]()
        with Contained("record the shape of", self._workflow.task, self.ticket.run):
            counted = records.MEMBERS in self._fields
            record, saved, ids = will.draw_up(self.context, self._workflow, first, record, counted)
        self._record = record
        return Claim(
            *self._step,
            record.dump(),
            fields=self._fields,
            blobs={records.MESSAGE + self.ticket.step_key: saved},
            ids=[*map(key, ids)],
            lease=self.context.lease,
        )

    def _renew(self, store: Store) -> Verdict:
        return store.begin_ending(*self._step, self.context.lease)

    def _beat(self) -> None:
        if journal := self.context.journal:
            self._renew(journal.quick)
            self._renewed = time.monotonic()

    def _build_close(self, error: BaseException | None) -> Close:
        record, children = changed(self._record, state="succeeded", end=now()), self._children
        if error is not None and not isinstance(error, Exception):
            # The process is exiting, so no caller hears of it. A worker ends what it leaves.
            record, self._finish_by = changed(record, gap=SILENT), records.SWEEP
        elif error is not None:
            redactor = Redactor(self.context.settings.redact)
            described = causes.describe(error, "", redactor, causes.format_traceback(error))
            note = "Sending the workflow failed part-way; the members already sent still run."
            record = changed(record, state="failed", error=described, notes=[note])
            self._finish_by = max(self._finish_by, records.FINISH)
        return Close(
            *self._step,
            record.dump(),
            fields={records.PARTLY_SENT: "{}"} if record.error else {},
            blobs=children.messages,
            ids=[*children.ids, *self._groups],
            finish_by=self._finish_by,
            lease=self.context.lease,
            children=children.records,
            keep_message=bool(record.gap),
        )

    def close(self, error: BaseException | None) -> None:
        self._pulse.stop()
        context, journal, run = self.context, self.context.journal, self.ticket.run
        if journal is None or self._claim is None:
            return
        close = self._build_close(error)
        writes: list[Write] = [close] if self._recorded else [self._claim, close]
        must_finish = journal.ask(lambda store: send(store, writes))
        if must_finish is None:
            journal.keep(writes)
            replay_when_back(journal)
        elif error is not None and not close.children:
            journal.ask(lambda store: store.drop(run))
        elif must_finish:
            journal.ask(lambda store: finish.finish(context, store, run))
        else:
            with journal.in_background():
                journal.ask(lambda store: pruner.prune_unattended(context, store))


def replay_when_back(journal: Journal) -> None:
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
def publishing(context: AppContext, canvas: Signature, options: Request) -> Iterator[None]:
    """Makes one run of all the messages that a group or chord sends."""
    outer = sender_for(context)
    covered = False
    with Contained("find the run of", canvas.task, canvas.id):
        covered = outer.covers(canvas, options)
    if covered:
        with outer.handing_on():
            yield
        return
    publisher = Publisher(outer, canvas, options)
    ending = Contained("record the sending of", canvas.task, publisher.ticket.run)
    try:
        with sending_as(publisher):
            yield
    except BaseException as error:
        with ending:
            publisher.close(error)
        raise
    with ending:
        publisher.close(None)
