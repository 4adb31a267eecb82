"""RabbitMQ as the broker."""

import re
from typing import Any

from amqp.exceptions import NotFound

from failwell.adapters.brokers.base import Broker, Glance
from failwell.adapters.brokers.recording import DELAY
from failwell.core.message import Message

# With quorum queues, a message waits for its ETA in a row of exchanges, as its key tells them to.
_DELAYING = re.compile(r"(.*celery_delayed_)(?:27|delivery)")


class RabbitMQ(Broker):
    drops_expired = shows_consumers = True

    def glance(self, queue: str) -> Glance:
        channel: Any = self.connection.channel()  # A refusal closes it.
        try:
            _, depth, consumers = channel.queue_declare(queue, passive=True)
        except NotFound:
            depth = consumers = 0
        channel.close()
        return Glance(depth, consumers)

    def properties_to_resend(self, message: Message) -> dict[str, Any]:
        properties = dict(message.properties)
        if properties.get("user_id") != self.connection.userid:
            properties.pop("user_id", None)  # It would discard a message in another's name.
        return properties

    def route_to_resend(self, message: Message, wait: int) -> tuple[str, str]:
        """Where it first went, but with only as much delay as is left."""
        delaying = _DELAYING.fullmatch(message.exchange)
        if delaying is None:
            return message.exchange, message.routing_key
        if wait < 1:
            return delaying[1] + "delivery", message.routing_key
        # Spelt out, since kombu 5.3 cannot, and a newer worker may have saved the message.
        delay = "".join(f"{bit}." for bit in f"{wait:028b}")
        return delaying[1] + "27", delay + DELAY.sub("", message.routing_key)
