"""What differs by broker. A new kind is a subclass of ``Broker``, named in ``_KINDS``."""

from celery import Celery
from kombu.connection import Connection

from failwell.adapters.brokers.base import Broker
from failwell.adapters.brokers.rabbitmq import RabbitMQ
from failwell.adapters.brokers.redis import RedisBroker
from failwell.adapters.brokers.sqs import SQS

_KINDS: dict[str, type[Broker]] = {"amqp": RabbitMQ, "redis": RedisBroker, "sqs": SQS}


def broker_on(connection: Connection) -> Broker:
    return _KINDS.get(connection.transport.driver_type, Broker)(connection)


def impatient_connection(app: Celery, url: str | None = None) -> Connection:
    """A new one, which tries each server once, and gives each only seconds to answer."""
    limits = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "read_timeout"), 5)
    connection: Connection = app.connection_for_read(
        url, connect_timeout=5, transport_options=limits
    )
    others = 0 if connection.transport_cls == "sentinel" else len(connection.alt[1:])
    retries = {"max_retries": others, "interval_start": 0, "interval_step": 0}
    own = broker_on(connection).impatient_options()
    connection.transport_options = (connection.transport_options or {}) | retries | own
    return connection


def visibility_timeout(app: Celery) -> float:
    """The most seconds for which any broker keeps back a message that is not acknowledged."""
    given = (app.conf.broker_transport_options or {}).get("visibility_timeout")
    usual = broker_on(app.connection_for_read()).keeps_back
    return max(float(given) if isinstance(given, int | float) else 0.0, usual)
