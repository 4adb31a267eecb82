"""Notes which queue each message comes from, which no broker says."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery
from kombu.entity import Queue
from kombu.message import Message


def watch_queues(app: Celery, note: Callable[[str], None]) -> None:
    amqp = app.amqp
    if not issubclass(amqp.Consumer, _ConsumerOverrides):
        amqp.Consumer = type(
            "Consumer", (_ConsumerOverrides, amqp.Consumer), {"failwell_note": staticmethod(note)}
        )


class _ConsumerOverrides:
    failwell_note: Callable[[str], None]

    def _basic_consume(self, queue: Queue, *args: Any, **options: Any) -> Any:
        """kombu gives every queue the same callback."""
        vars(self)["_receive_callback"] = partial(self._failwell_receive, queue.name)
        try:
            return super()._basic_consume(queue, *args, **options)  # type: ignore[misc]
        finally:
            del vars(self)["_receive_callback"]

    def _failwell_receive(self, queue: str, message: Message) -> Any:
        self.failwell_note(queue)
        return super()._receive_callback(message)  # type: ignore[misc]
