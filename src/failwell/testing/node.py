"""The test worker's main process: it takes messages, keeps timers, and can die."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone
from functools import partial
from types import SimpleNamespace
from typing import Any

from celery import Celery
from celery.app.task import Context
from celery.worker import state as worker_state
from celery.worker.control import Panel
from kombu.serialization import prepare_accept_content

from failwell.adapters import consumer, offline
from failwell.context import AppContext
from failwell.core import ticket as tickets
from failwell.engine.sending import sending_as
from failwell.engine.start import deadlines
from failwell.engine.step import chords
from failwell.hooks.backend import adopt
from failwell.hooks.worker import ConsumerStep
from failwell.maintenance.upkeep import Upkeep
from failwell.testing import broker
from failwell.testing.agenda import Agenda, Job
from failwell.testing.backend import MemoryBackend
from failwell.testing.faults import Call, Faults
from failwell.testing.journal import journal_in_memory
from failwell.testing.pool import Pool
from failwell.testing.queues import Queues

HOSTNAME = "failwell@test"
#: In milliseconds. No pause in a debugger may count as a death.
_LEASE = 365 * 86_400_000
_COMMANDS = ("revoke", "terminate", "revoke_by_stamped_headers")


class Node:
    def __init__(self, app: Celery, limit: int) -> None:
        self.app, self.context = app, AppContext.of(app)
        self.agenda, self.faults = Agenda(limit), Faults(app)
        self.pool = Pool(app, self.agenda, self.faults, self._die)
        self._consumer = offline.OfflineConsumer(app, HOSTNAME, self.pool, self, self.pool.run)
        self._queues = Queues(self.context, self.agenda, self._take)
        self._connect = partial(broker.connect, self._deliver, self._queues.purge)
        self._channel = self._connect().channel()
        self._deadlines: set[tuple[str, int]] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        app, context = self.app, self.context
        backend = MemoryBackend(app, self._work_for_result)
        with ExitStack() as stack:
            if context.installed:
                adopt(context, backend)
                ConsumerStep(self._consumer)
            self._receive = self._consumer.create_task_handler()
            stack.enter_context(offline.rewired(app, self._connect, backend))
            stack.enter_context(offline.swapped(vars(app), now=self._now))
            stack.enter_context(offline.worker_process(self._note_errback))
            stack.enter_context(offline.expiring_only_if(app, self.pool.is_overdue))
            stack.enter_context(journal_in_memory(context))
            self._start()
            yield

    def _now(self) -> Any:
        return self.agenda.now().astimezone(self.app.timezone)

    def _work_for_result(self, has_come: Callable[[], bool]) -> None:
        if chords.joining.get():
            return  # A chord collects results that are there already.
        if not self.agenda.busy:
            self.agenda.run()
        else:
            # A task waits for another, which a real worker would run in a second process.
            with sending_as(None):
                while not has_come() and self.agenda.run_next():
                    pass

    def _note_errback(self, task: Any, args: Any, kwargs: Any) -> None:
        """Celery calls one that takes the request and the error on the spot."""
        if len(args) >= 3 and isinstance(args[0], Context) and task.app is self.app:
            self.pool.calls.append(Call(task.name, None, args, kwargs, self.agenda.now()))

    # Messages

    def _deliver(self, envelope: broker.Envelope) -> None:
        conf, message = self.app.conf, broker.Delivery(envelope, self._channel)
        message.accept = prepare_accept_content(conf.accept_content)
        exchange, headers = message.delivery_info["exchange"], message.headers
        if exchange == f"{conf.control_exchange}.pidbox":
            self._obey(message.payload)
        elif "task" in headers or (conf.task_protocol == 1 and exchange != conf.event_exchange):
            label = f"Task {headers['task']}[{headers['id']}]" if "task" in headers else "A task"
            self._queues.put(message, label)
            self._set_deadline(headers if "task" in headers else message.payload)

    def _take(self, message: broker.Delivery) -> None:
        self._receive(message)

    def _set_deadline(self, headers: dict[str, Any]) -> None:
        """On the agenda's clock, which the journal's does not follow."""
        packed = tickets.packed_in(
            headers.get(tickets.HEADER), self.context.namespace, headers.get("id", "")
        )
        ticket = tickets.Ticket.unpack(packed) if packed else tickets.Ticket("", "")
        run, at = ticket.run, tickets.deadline_in(ticket.flags)
        if at and (run, at) not in self._deadlines:
            self._deadlines.add((run, at))
            due = datetime.fromtimestamp(at / 1000, timezone.utc)
            self.agenda.add(partial(self._end_at, run, at), f"The deadline of run {run}", due)

    def _end_at(self, run: str, at: int) -> None:
        if (record := self.context.store.load(run)) and tickets.deadline_in(record.flags) == at:
            deadlines.end(self.context, record)

    def _obey(self, command: dict[str, Any]) -> None:
        """At once: a broadcast overtakes whatever is queued."""
        if command["method"] in _COMMANDS:
            state = SimpleNamespace(app=self.app, hostname=HOSTNAME, consumer=self._consumer)
            with sending_as(None):
                Panel.data[command["method"]](state, **command["arguments"])
            self.pool.end_if_terminated()
        elif command["method"] in ("add_consumer", "cancel_consumer"):
            getattr(self._queues, command["method"])(command["arguments"]["queue"])

    # What Celery calls on a timer

    def call_at(self, _: float, function: Callable[..., Any], args: Any, **__: Any) -> Job:
        [request] = args
        return self.agenda.add(partial(function, request), str(request), request.eta, request)

    def call_repeatedly(self, seconds: float, function: Callable[[], Any]) -> Job:
        def later() -> Job:
            due = self.agenda.now() + timedelta(seconds=seconds)
            return self.agenda.add(tick, f"The timer for {function.__qualname__}", due)

        def tick() -> None:
            if not first.cancelled:
                function()
            if not first.cancelled:
                later()

        first = later()
        return first

    # Life and death

    def _start(self) -> None:
        self.context.worker.start()
        self.context.store.beat(self.context.worker.id, json.dumps({"name": HOSTNAME}), _LEASE)

    def _die(self, running: Any) -> None:
        """The broker takes back what was not acknowledged, and a new worker finds the rest."""
        waiting = [job for job in sorted(self.agenda.jobs) if job.request and not job.cancelled]
        for job in waiting:
            job.cancel()
        for request in [running, *(job.request for job in waiting)]:
            worker_state.task_ready(request)
            consumer.scheduled.discard(request)
            request.message.reject(requeue=not request.acknowledged)
        self.context.store.beat(self.context.worker.id, "{}", 0)
        self._start()
        Upkeep(self.context).run(trusted=lambda: True)
