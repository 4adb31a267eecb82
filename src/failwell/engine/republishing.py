"""Sends a saved message again: the same bytes, compression, headers and properties."""

import re
import time
from typing import Any

from kombu.transport.native_delayed_delivery import calculate_routing_key

from failwell.context import AppContext
from failwell.core.message import Message, moment
from failwell.core.ticket import HEADER, Ticket

# With quorum queues, a message waits for its ETA in a row of exchanges, as its key tells them to.
_DELAYING = re.compile(r"(.*celery_delayed_)(?:27|delivery)")
_DELAY = re.compile(r"^(?:[01]\.){28}")


def republish(context: AppContext, producer: Any, message: Message, ticket: Ticket) -> None:
    app = context.app
    headers: dict[str, Any] = message.headers | {"retries": 0}
    ahead = {name: (moment(headers.get(name)) or 0) - time.time() for name in ("eta", "expires")}
    headers |= {name: None for name, seconds in ahead.items() if seconds <= 0}
    headers[HEADER] = ticket.header(context.namespace, headers["id"])
    properties = dict(message.properties)
    if properties.get("user_id") != producer.connection.userid:
        if producer.connection.transport.driver_type == "amqp":
            properties.pop("user_id", None)  # RabbitMQ would discard a message in another's name.
    lifetime = int(properties["expiration"]) / 1000 if "expiration" in properties else None
    exchange, routing_key = _route(message, int(ahead["eta"]))
    queues = app.amqp.queues
    known = not exchange and routing_key and (routing_key in queues or queues.create_missing)
    options = {
        "exchange": exchange,
        "routing_key": routing_key,
        "declare": [queues[routing_key]] if known else None,
        "content_type": message.content_type,
        "content_encoding": message.content_encoding,
        "compression": headers.pop("compression", None),
        "headers": headers,
        "expiration": ahead["expires"] if ahead["expires"] > 0 else lifetime,
        "retry": app.conf.task_publish_retry,
        "retry_policy": dict(app.conf.task_publish_retry_policy),
    }
    producer.publish(message.body, **properties | options)


def _route(message: Message, wait: int) -> tuple[str, str]:
    """Where it first went, but with only as much delay as is left."""
    delaying = _DELAYING.fullmatch(message.exchange)
    if delaying is None:
        return message.exchange, message.routing_key
    if wait < 1:
        return delaying[1] + "delivery", message.routing_key
    return delaying[1] + "27", calculate_routing_key(wait, _DELAY.sub("", message.routing_key))
