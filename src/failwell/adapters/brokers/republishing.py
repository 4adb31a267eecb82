"""Sends a saved message again: the same bytes, compression, headers and properties."""

import time
from typing import Any

from celery import Celery
from kombu.messaging import Producer

from failwell.adapters.brokers import broker_on
from failwell.core.message import Message, moment
from failwell.core.ticket import HEADER, Ticket


def republish(
    app: Celery,
    producer: Producer,
    message: Message,
    ticket: Ticket,
    namespace: str,
    afresh: bool = True,
) -> None:
    """``afresh`` gives the step all its retries again."""
    headers: dict[str, Any] = message.headers | ({"retries": 0} if afresh else {})
    ahead = {name: (moment(headers.get(name)) or 0) - time.time() for name in ("eta", "expires")}
    headers |= {name: None for name, seconds in ahead.items() if seconds <= 0}
    headers[HEADER] = ticket.header(namespace, headers["id"])
    broker = broker_on(producer.connection)
    properties = broker.properties_to_resend(message)
    lifetime = int(properties["expiration"]) / 1000 if "expiration" in properties else None
    exchange, routing_key = broker.route_to_resend(message, int(ahead["eta"]))
    queues = app.amqp.queues
    known = not exchange and routing_key and (routing_key in queues or queues.create_missing)
    declares = known and broker.needs_declare({"queue": queues[routing_key]})
    options = {
        "exchange": exchange,
        "routing_key": routing_key,
        "declare": [queues[routing_key]] if declares else None,
        "content_type": message.content_type,
        "content_encoding": message.content_encoding,
        "compression": headers.pop("compression", None),
        "headers": headers,
        "expiration": ahead["expires"] if ahead["expires"] > 0 else lifetime,
        "retry": app.conf.task_publish_retry,
        "retry_policy": dict(app.conf.task_publish_retry_policy),
    }
    producer.publish(message.body, **properties | options)
