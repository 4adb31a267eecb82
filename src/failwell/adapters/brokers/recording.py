"""Learns what a publish sends, and to which queue, without encoding anything twice."""

import re
from typing import Any

from celery import Celery
from kombu import serialization
from kombu.common import Broadcast
from kombu.messaging import Producer

from failwell.core.message import Content, Message

#: Options of ``Producer.publish`` that are no properties of the message.
_NOT_SENT = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "headers", "declare", "retry"}
    | {"retry_policy", "timeout", "confirm_timeout", "mandatory", "immediate"}
)
#: With quorum queues, a routing key starts with the delay that its ETA calls for.
DELAY = re.compile(r"^(?:[01]\.){28}")


class Recorder:
    """Stands in for the producer while Celery sends one task."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._sent: tuple[dict[str, Any], Content] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        # What follows the task is the event that says it was sent.
        if self._sent or options.get("content_type"):
            return self._producer.publish(body, **options)
        kind, encoding, data = content = serialization.dumps(body, options.get("serializer"))
        encoded = options | {"content_type": kind, "content_encoding": encoding}
        answer = self._producer.publish(data, **encoded)
        self._sent = options, content
        return answer

    def message(self) -> Message | None:
        """As a worker will get it."""
        if self._sent is None:
            return None
        options, content = self._sent
        properties = {name: one for name, one in options.items() if name not in _NOT_SENT}
        return Message.of(options["headers"], properties, options, content)


def queue_of(app: Celery, message: Message) -> str:
    """Empty if the app knows of no queue that the message's exchange feeds with it."""
    if not message.exchange:
        return message.routing_key
    routing_key = DELAY.sub("", message.routing_key)
    delayed = routing_key != message.routing_key
    for queue in app.amqp.queues.values():
        for bound in () if isinstance(queue, Broadcast) else (queue, *queue.bindings):
            if bound.exchange and (delayed or bound.exchange.name == message.exchange):
                if _matches(bound.exchange.type, bound.routing_key or "", routing_key):
                    return str(queue.name)
    return ""


def _matches(kind: str, pattern: str, routing_key: str) -> bool:
    if kind != "topic":
        return kind == "fanout" or (kind == "direct" and pattern == routing_key)
    words = {"#": r"(\.[^.]*)*", "*": r"\.[^.]*"}
    parts = (words.get(word) or re.escape("." + word) for word in pattern.split("."))
    return bool(re.fullmatch("".join(parts), "." + routing_key))
