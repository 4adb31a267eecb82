"""One message in the hands of one worker: all that is known of a step before it runs."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import inf

from celery.app.task import Context
from celery.backends.base import Backend
from kombu import serialization

from failwell.context import AppContext
from failwell.core import canvas, marks
from failwell.core import ticket as tickets
from failwell.core.canvas import Request
from failwell.core.message import EMBEDDED, Content, Message
from failwell.core.redaction.redact import Redactor
from failwell.core.ticket import Ticket
from failwell.engine import results, saving


@dataclass
class Delivery:
    context: AppContext
    ticket: Ticket
    #: As it arrived. The task may change the live one.
    request: Request
    #: ``None`` where the worker has only what it has decoded.
    content: Content | None
    #: Given if an exchange may have put the message on other queues too.
    queue: str = ""

    def __post_init__(self) -> None:
        self.id, self.name = str(self.request["id"]), str(self.request["task"])
        self.task = task = self.context.task(self.name)
        #: It is the task with which Celery waits for a chord's header.
        self.is_poll = self.name == canvas.UNLOCK
        self.acks_late = bool(getattr(task, "acks_late", False))
        #: A poll does no work of its own, so polling again is always safe.
        self.retries_if_lost = self.is_poll or bool(getattr(task, "retry_on_worker_lost", False))

    @property
    def backend(self) -> Backend:
        return results.backend_for(self.context, self.name)

    @property
    def scopes(self) -> list[marks.Scope]:
        return marks.scopes(self.request)

    @property
    def destination(self) -> str:
        return self.queue or (self.request.get("delivery_info") or {}).get("routing_key") or ""

    @property
    def time_limit(self) -> float:
        """In seconds: the shortest that its message or its task gives."""
        own = (getattr(self.task, name, None) for name in ("time_limit", "soft_time_limit"))
        limits = (*(self.request.get("timelimit") or ()), *own)
        return min((one for one in limits if one and isinstance(one, int | float)), default=inf)

    @property
    def message(self) -> Message:
        request, content = self.request, self.content
        if content is None:
            embed = {name: request.get(name) for name in EMBEDDED}
            body = (request["args"], request["kwargs"], embed)
            content = serialization.dumps(body, self.context.app.conf.task_serializer)
        properties, route = request.get("properties") or {}, request.get("delivery_info") or {}
        return Message.of(request, properties, route, content)

    @cached_property
    def decoded(self) -> Request:
        """From the message again, since the task may have changed its arguments in place."""
        with suppress(Exception):
            return {**self.request, **self.message.request(self.context.accept)}
        return self.request

    @cached_property
    def redactor(self) -> Redactor:
        return saving.redactor_for(self.context, self.task, self.decoded, self.ticket)

    def celery_request(self, worker: str) -> Context:
        """One like that which the task would see."""
        hidden = (tickets.HEADER, marks.ALLOW, marks.ON_END, marks.UNDO)
        request = {name: value for name, value in self.request.items() if name not in hidden}
        hostname = request.get("hostname") or worker or None
        return Context(request, called_directly=False, hostname=hostname)
