"""Learns what a publish sends, and to which queue, without encoding anything twice."""

import re
from typing import Any

from celery import Celery
from celery.app.routes import MapRoute
from kombu import compression, serialization
from kombu.common import Broadcast
from kombu.messaging import Producer

from failwell.core.message import Content, Message

#: Options of ``Producer.publish`` that are no properties of the message.
_NOT_SENT = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "headers", "declare", "retry"}
    | {"retry_policy", "timeout", "confirm_timeout", "mandatory", "immediate"}
)
#: Options that Celery does not pass on to it.
_USED_UP = ("queue", "exchange_type", "event_dispatcher")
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


class Preview(Recorder):
    """What Celery will make of a message and its options, unless a receiver changes it."""

    def __init__(self, app: Celery, message: Any, options: dict[str, Any]) -> None:
        headers, properties, body, _ = message
        given = {name: one for name, one in options.items() if name not in _USED_UP}
        given["headers"] = headers | (options.get("headers") or {})
        sent = properties | given | _route(app, options)
        serializer = options.get("serializer") or app.conf.task_serializer
        self._sent = sent, serialization.dumps(body, serializer)
        if compressor := options.get("compression") or app.conf.task_compression:
            given["headers"]["compression"] = compression.get_encoder(compressor)[1]


def _route(app: Celery, options: dict[str, Any]) -> dict[str, Any]:
    queue, exchange, key = (options.get(name) for name in ("queue", "exchange", "routing_key"))
    if queue is None and exchange is None:
        queue = app.amqp.default_queue
    name = getattr(queue, "name", options.get("queue"))
    bound = app.amqp.queues[queue] if isinstance(queue, str) else queue
    own = getattr(bound, "exchange", None)
    mode = options.get("delivery_mode") or getattr(own, "delivery_mode", None)
    kind = options.get("exchange_type") or getattr(own, "type", "direct")
    if kind == "direct" and not (exchange and key):
        exchange, key = "", name
    elif exchange is None:
        exchange = getattr(own, "name", "") or app.amqp.default_exchange
        key = key or getattr(bound, "routing_key", "") or app.conf.task_default_routing_key
    mode = mode or app.conf.task_default_delivery_mode
    return {"exchange": exchange, "routing_key": key, "delivery_mode": mode}


def queue_for(app: Celery, task: str, options: dict[str, Any]) -> str:
    """Where a message will go. Empty if a router's code decides, which must not run twice."""
    router = app.amqp.router
    if not all(type(one) is MapRoute for one in router.routes):
        return ""
    return queue_of(app, Message.of({}, {}, _route(app, router.route(options, task)), ("", "", "")))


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
