"""The test worker's queues. A test can purge them or cancel their consumer, and so stall a run."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from functools import partial

from failwell.adapters.brokers.recording import queue_of
from failwell.context import AppContext
from failwell.core import ticket as tickets
from failwell.core.message import Message, moment
from failwell.core.report.stall import Reason
from failwell.engine.stalls import judging
from failwell.testing.agenda import Agenda
from failwell.testing.broker import Delivery


class Queues:
    def __init__(
        self, context: AppContext, agenda: Agenda, receive: Callable[[Delivery], object]
    ) -> None:
        self._context, self._agenda, self._receive = context, agenda, receive
        #: By queue, each with its label.
        self._messages: dict[str, dict[Delivery, str]] = defaultdict(dict)
        self._unconsumed: set[str] = set()
        #: By run and step key.
        self._stalls: dict[str, dict[str, judging.Fate]] = defaultdict(dict)

    def put(self, message: Delivery, label: str) -> None:
        route = Message.of({}, {}, message.delivery_info, ("", "", b""))
        queue = queue_of(self._context.app, route)
        self._messages[queue][message] = label
        self._agenda.add(partial(self._take, queue, message), label)

    def _take(self, queue: str, message: Delivery) -> None:
        if message not in self._messages[queue]:
            return
        if queue in self._unconsumed:
            self._stall_later(queue, message, "no_consumer")
        else:
            del self._messages[queue][message]
            if self._stalls:
                self._note(message, None)
            self._receive(message)

    def purge(self, queue: str) -> int:
        purged = self._messages.pop(queue, {})
        for message in purged:
            self._stall_later(queue, message, "message_gone")
        return len(purged)

    def cancel_consumer(self, queue: str) -> None:
        self._unconsumed.add(queue)

    def add_consumer(self, queue: str) -> None:
        self._unconsumed.discard(queue)
        for message, label in self._messages[queue].items():
            self._agenda.add(partial(self._take, queue, message), label)

    def _stall_later(self, queue: str, message: Delivery, reason: Reason) -> None:
        def stall() -> None:
            waits = queue in self._unconsumed and message in self._messages[queue]
            if waits or reason == "message_gone":
                self._note(message, reason)

        eta = datetime.fromtimestamp(moment(message.headers.get("eta")) or 0, timezone.utc)
        after = timedelta(seconds=self._context.settings.stalled_after)
        self._agenda.add(stall, f"The stall in {queue}", max(eta, self._agenda.now()) + after)

    def _note(self, message: Delivery, reason: Reason | None) -> None:
        context, headers = self._context, message.headers
        packed = tickets.packed_in(
            headers.get(tickets.HEADER), context.namespace, headers.get("id", "")
        )
        if not (
            packed and (run := context.store.load((ticket := tickets.Ticket.unpack(packed)).run))
        ):
            return
        stalls = self._stalls[ticket.run]
        stalls.pop(ticket.step_key, None)
        state = run.step_states.get(ticket.step_key)
        if reason and state and state.open and state.attempt_number == ticket.attempt_number:
            stalls[ticket.step_key] = reason
        waiting = {name: fate for name, fate in stalls.items() if run.step_states[name].open}
        judging.note(context, run, judging.Judgement(waiting))
