"""A kombu transport that hands each message to the test worker, whatever its queue."""

import base64
from collections.abc import Callable
from typing import Any

from kombu.connection import Connection
from kombu.transport import virtual
from kombu.utils import json
from kombu.utils.encoding import ensure_bytes

from failwell.adapters.offline import WITH_BROADCASTS

Envelope = dict[str, Any]


def connect(deliver: Callable[[Envelope], None], purge: Callable[[str], int]) -> Any:
    return Connection(transport=Transport, transport_options={"deliver": deliver, "purge": purge})


class Channel(virtual.Channel):
    from_transport_options: Any = (*virtual.Channel.from_transport_options, "deliver", "purge")
    do_restore = False
    deliver: Callable[[Envelope], None]
    purge: Callable[[str], int]

    def queue_purge(self, queue: str, **_: Any) -> int:
        return self.purge(queue)

    def basic_publish(self, message: Envelope, exchange: str, routing_key: str, **_: Any) -> None:
        message["body"] = base64.b64encode(ensure_bytes(message["body"])).decode()
        properties = message["properties"]
        properties.update(body_encoding="base64", delivery_tag="")
        properties["delivery_info"].update(exchange=exchange, routing_key=routing_key)
        # As on Redis, so that a header that cannot be sent fails here too.
        self.deliver(json.loads(json.dumps(message)))


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "memory"
    implements = WITH_BROADCASTS

    def drain_events(self, connection: Any, timeout: Any = None, **_: Any) -> None:
        """Nothing ever comes back, so waiting would be in vain."""
        raise TimeoutError


class Delivery(virtual.Message):
    """A message in the worker's hands."""

    def __init__(self, envelope: Envelope, channel: Channel) -> None:
        self._text, self._deliver = json.dumps(envelope), channel.deliver
        super().__init__(envelope, channel)  # type: ignore[no-untyped-call]

    def ack(self, multiple: bool = False) -> None:
        """The broker has kept no copy."""

    def reject(self, requeue: bool = False) -> None:
        if requeue:
            envelope = json.loads(self._text)
            envelope["properties"]["delivery_info"]["redelivered"] = True
            self._deliver(envelope)
