"""What failwell asks of a broker, and the answers for one that it knows nothing about."""

from collections.abc import Mapping
from typing import Any

from kombu.connection import Connection

from failwell.core.message import Message
from failwell.store.locate import Location


class Broker:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @property
    def has_fanout(self) -> bool:
        """Without it there is no remote control, so workers cannot be asked anything."""
        return "fanout" in self.connection.transport.implements.exchange_type

    def journal_location(self) -> Location | None:
        """Where a journal could be kept on the same server."""
        return None

    def needs_declare(self, options: Mapping[str, Any]) -> bool:
        """Whether a message with these options must have its queue declared."""
        return True

    def properties_to_resend(self, message: Message) -> dict[str, Any]:
        return dict(message.properties)

    def route_to_resend(self, message: Message, wait: int) -> tuple[str, str]:
        """The exchange and routing key of a saved message, whose ETA is ``wait`` seconds away."""
        return message.exchange, message.routing_key

    def remove_queue(self, name: str) -> None:
        """For the demo, whose key prefix is also ``name``."""
        self.connection.default_channel.queue_delete(name)
