"""The sender that holds a workflow's first messages back until the journal has them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from celery import signals
from celery.canvas import Signature
from kombu.messaging import Producer

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.canvas import UNLOCK, Request
from failwell.core.message import Message
from failwell.core.step import Start
from failwell.core.ticket import Ticket
from failwell.engine import addons, results, saving
from failwell.engine.containment import Contained
from failwell.engine.sending import Children, Outgoing, Sender, first_record, now, sending_as
from failwell.engine.start.shapes import Result
from failwell.store.interface import Change, Claim, Close, Store, Write, key


@dataclass
class _First:
    ticket: Ticket
    message: Outgoing
    send: Callable[[Producer], object]
    #: As the broker got it, where a signal's receiver has changed it.
    amended: Outgoing | None = None
    sent: bool = False


class Starter(Sender):
    def __init__(self, context: AppContext, parent: str, flags: str) -> None:
        super().__init__(context, parent)
        self.ticket = self.new_run()._replace(flags=flags)
        #: Until then, the hook hands each message to ``hold``.
        self.released = False
        self._children = Children(context, self.ticket)
        self._firsts: list[_First] = []
        self._sending: _First | None = None

    def covers(self, canvas: Signature, options: Request) -> bool:
        return not self.released

    def prepare(self, workflow: Signature) -> Result:
        with sending_as(self):
            result = workflow.apply_async()
        if result is None:
            raise ValueError(
                "start got no result from apply_async: the workflow is an empty chain, or its "
                "task's class puts off sending."
            )
        return result

    def hold(self, message: Outgoing, send: Callable[[Producer], object]) -> None:
        own = self.ticket
        ticket = self._children.ticket_for(
            message, own.step_key, tickets.PLAN, own.key, self.parent
        )
        self._firsts.append(_First(ticket._replace(position=len(self._firsts)), message, send))

    # The journal

    def event(self) -> Start:
        """The run, with a stand-in for this sender whose close has opened the first steps."""
        context, run = self.context, self.ticket.run
        fields = {"parent": self.parent} if self.parent else {}
        ids, tags, finish_by, children = set[str](), set[str](), records.CLEAN, {}
        for ticket, message in ((first.ticket, first.message) for first in self._recorded()):
            # A receiver may yet mask the arguments.
            shown = not signals.before_task_publish.receivers
            children[ticket.step_key] = self._record(ticket, message, shown)
            with Contained("record what follows", message.task, message.id):
                plan = saving.plan_of(context, ticket, _request(message), _published(message))
                fields.update(one for one in plan.fields.items() if one[0] not in fields)
                finish_by = max(finish_by, plan.finish_by)
                ids.update(plan.ids)
                tags.update(plan.tags)
        stand_in = AttemptRecord(id=run, task="failwell.start", is_publisher=True, start=now())
        tasks = (first.message.task for first in self._firsts if first.message.task != UNLOCK)
        return Start(
            *(run, self.ticket.step_key, 0, context.temporary_owner()),
            changed(stand_in, state="succeeded", end=now()).dump(),
            fields=fields,
            blobs=dict(self._children.messages),
            ids=sorted(ids),
            tags=sorted(tags),
            finish_by=finish_by,
            lease=context.lease,
            children=children,
            task=key(next(tasks, "")),
        )

    def _recorded(self) -> Iterator[_First]:
        """No worker would close a step whose task has its own Strategy."""
        for first in self._firsts:
            task = self.context.task(first.message.task)
            if task is None or hasattr(task, "failwell_base"):
                yield first

    def _record(self, ticket: Ticket, message: Outgoing, shown: bool) -> str:
        record = first_record(ticket, message.id, message.task, message.headers, message.embed)
        with Contained("save the message of", message.task, message.id):
            record = self._children.keep(ticket, message, record)
            if shown and (task := self.context.task(message.task)):
                call = (self.context, task, request := _request(message), ticket)
                stamps = saving.stamps(*call) if request.get("stamps") else ""
                record = changed(record, arguments=saving.arguments(*call), stamps=stamps)
        return record.dump()

    def go_unrecorded(self, event: Start) -> list[Write]:
        """The journal is away. Returns what it needs later, to know how many members there are."""
        if len(self._firsts) == 1:
            self._firsts[0].ticket = self._firsts[0].ticket._replace(sender="")
            return []
        for first in self._firsts:
            first.ticket = first.ticket._replace(flags=first.ticket.flags + tickets.UNTRACKED)
        step = (event.run, event.step_key, 0, event.owner, event.record)
        close = Close(*step, ids=event.ids, children=event.children, lease=event.lease)
        return [Claim(*step, event.fields, lease=event.lease), close]

    def amend(self, store: Store) -> None:
        """Saves what a signal's receivers have made of the messages that still wait."""
        amended = [(first.ticket, first.amended) for first in self._recorded() if first.amended]
        new = {ticket.step_key: self._record(ticket, message, True) for ticket, message in amended}
        version, messages = 1, self._children.messages
        for _ in range(3):
            names = messages.keys() & {records.MESSAGE + step_key for step_key in new}
            change = Change(
                fields={records.attempt_field(step_key, 0): one for step_key, one in new.items()},
                blobs={name: messages[name] for name in names},
            )
            if not new or store.update(self.ticket.run, change, version):
                return
            if (record := store.load(self.ticket.run)) is None:
                return
            version, states = record.version, record.step_states
            new = {one: new[one] for one in new if states.get(one) == records.StepState()}

    # The broker

    def publish(self) -> None:
        self.released, app = True, self.context.app
        with sending_as(self), app.producer_or_acquire() as producer:
            for first in self._firsts:
                self._sending = first
                with compat.library_errors(producer):
                    first.send(producer)

    def ticket_for(self, message: Outgoing) -> Ticket:
        first = self._sending
        own = first and (message.id, message.task) == (first.message.id, first.message.task)
        return first.ticket if first and own else self.new_run()

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        if (first := self._sending) and ticket.run == self.ticket.run:
            first.sent = True
            if _published(message) != _published(first.message):
                first.amended = message

    def lose_track(self, step_id: str) -> None:
        if self._sending and self._sending.message.id == step_id:
            self._sending.sent = True

    @property
    def is_amended(self) -> bool:
        return any(first.amended for first in self._firsts)

    @property
    def has_sent(self) -> bool:
        return any(first.sent and first.message.task != UNLOCK for first in self._firsts)

    @property
    def count_sent(self) -> int:
        return sum(first.sent for first in self._firsts)

    def discard(self) -> None:
        """An add-on may have taken a lock for each, which only its running would free."""
        for message in (first.message for first in self._firsts if not first.sent):
            request = results.bare_context(message.id, message.task)
            request.update(args=message.call["args"], kwargs=message.call["kwargs"])
            addons.unlock(self.context.task(message.task), request, started=False)


def _published(message: Outgoing) -> Message:
    published = message.recorder and message.recorder.message()
    assert published
    return published


def _request(message: Outgoing) -> Request:
    return {**_published(message).headers, **message.call, **message.embed}
