"""Notes which queues a worker consumes, and which each message comes from: no broker says."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from celery import Celery
from kombu.entity import Queue

from failwell.core.message import came_back


class Intake:
    def __init__(self, app: Celery, note: Callable[[str], None]) -> None:
        self._note, self._priority = note, app.conf.task_default_priority or 0
        self._consumers: WeakSet[Any] = WeakSet()
        self._taken: Counter[str] = Counter()

    def queues(self) -> dict[str, int]:
        """Each with how many messages have been taken from it in the order that they were sent."""
        names = [name for one in [*self._consumers] for name in [*one._active_tags]]
        return {name: self._taken[name] for name in sorted(names)}

    def callback(self, consumer: Any, queue: str, receive: Callable[[Any], Any]) -> Any:
        self._consumers.add(consumer)
        return partial(self._receive, queue, receive)

    def _receive(self, queue: str, receive: Callable[[Any], Any], message: Any) -> Any:
        self._note(queue)
        if (message.properties.get("priority") or 0) == self._priority:
            self._taken[queue] += not came_back(message.delivery_info or {})
        return receive(message)


def watch_queues(app: Celery, note: Callable[[str], None]) -> Intake:
    amqp = app.amqp
    if not issubclass(amqp.Consumer, _ConsumerOverrides):
        amqp.Consumer = type(
            "Consumer", (_ConsumerOverrides, amqp.Consumer), {"failwell_intake": Intake(app, note)}
        )
    intake: Intake = amqp.Consumer.failwell_intake
    return intake


class _ConsumerOverrides:
    failwell_intake: Intake
    _receive_callback: Callable[[Any], Any]

    def _basic_consume(self, queue: Queue, *args: Any, **options: Any) -> Any:
        """kombu gives every queue the same callback."""
        own = self.failwell_intake.callback(self, queue.name, self._receive_callback)
        vars(self)["_receive_callback"] = own
        try:
            return super()._basic_consume(queue, *args, **options)  # type: ignore[misc]
        finally:
            del vars(self)["_receive_callback"]
