"""What failwell asks of a broker, and the answers for one that it knows nothing about."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from celery import Celery
from kombu.connection import Connection
from kombu.messaging import Consumer

from failwell.core.message import Message
from failwell.store.locate import Location

if TYPE_CHECKING:  # It needs redis-py.
    from failwell.adapters.brokers.unacked import Unacked


class Glance(NamedTuple):
    """A queue as it is just now."""

    #: The messages that no consumer has been given.
    depth: int
    #: ``None`` if the broker does not know.
    consumers: int | None = None
    #: Then this changes whenever a message is taken.
    oldest: str = ""
    #: Only a broker that counts roughly gives these: taken but not acknowledged, and not yet due.
    in_flight: int = 0
    delayed: int = 0


class Broker:
    #: It drops a message at its ``expires``, and tells nobody.
    drops_expired = False
    #: It says how many consumers a queue has, of whatever kind.
    shows_consumers = False
    #: The priority whose messages no later ones overtake, if one is known.
    first_priority: int | None = None
    #: Its counts are estimates that lag, and it keeps no order.
    counts_roughly = False
    #: In seconds: kombu's visibility timeout on Redis, and twice RabbitMQ's consumer timeout.
    keeps_back = 3600.0

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @property
    def has_fanout(self) -> bool:
        """Without it there is no remote control, so workers cannot be asked anything."""
        return "fanout" in self.connection.transport.implements.exchange_type

    def journal_location(self) -> Location | None:
        """Where a journal could be kept on the same server."""
        return None

    def impatient_options(self) -> dict[str, Any]:
        """Transport options of its own, with which a call waits only seconds."""
        return {}

    def glance(self, queue: str) -> Glance | None:
        """In a fixed few calls. ``None`` if this kind of broker cannot tell."""
        return None

    def queues(self) -> set[str]:
        """Those that tasks have been sent to, if it can list them."""
        return set()

    def unacked(self, namespace: str, worker_id: str) -> "Unacked | None":
        """Only a broker that is slow to take back a dead worker's messages needs the help."""
        return None

    def tolerate_outages(self, channel: Any, earlier: WeakSet[Any]) -> None:
        """For each channel that a worker takes tasks from, with one set to remember them in."""

    def prepare_to_consume(self, channel: Any) -> None:
        """For each channel that a worker takes tasks from."""

    def stop_consuming(self, consumer: Consumer) -> None:
        """As a warm shutdown begins to wait for its tasks."""

    def prepare_to_publish(self, app: Celery) -> None:
        """In a worker, whose steps send one message at a time."""

    def needs_declare(self, options: Mapping[str, Any]) -> bool:
        """Whether a message with these options must have its queue declared."""
        return True

    def properties_to_resend(self, message: Message) -> dict[str, Any]:
        return dict(message.properties)

    def options_after_resume(self, options: dict[str, Any], resumed: int) -> dict[str, Any]:
        """Those to change in a message that may also have been sent before the resume."""
        return {}

    def is_too_large(self, error: Exception) -> bool:
        """Whether it refused a message for a size that counts the headers."""
        return False

    def route_to_resend(self, message: Message, wait: int) -> tuple[str, str]:
        """The exchange and routing key of a saved message, whose ETA is ``wait`` seconds away."""
        return message.exchange, message.routing_key

    def remove_queue(self, name: str) -> None:
        """For the demo, whose key prefix is also ``name``."""
        self.connection.default_channel.queue_delete(name)
