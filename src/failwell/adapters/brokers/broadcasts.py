"""Tells every worker of attempts that are over, as Celery tells them of a revoke.

The news goes with a ping that asks for no reply, which a worker without failwell ignores.
"""

import logging
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from celery import Celery
from kombu.messaging import Producer

from failwell.adapters.brokers import broker_on, impatient_connection
from failwell.adapters.compat import STEERING

logger = logging.getLogger("failwell")

#: How many attempts one broadcast names.
MOST = 1000
#: The name of the ping's argument.
CLOSED = "failwell_closed"
#: A broker that took over so many seconds is left alone for so many times as long.
_SLOW, _BACK_OFF = 4, 10
_quiet_until: WeakKeyDictionary[Celery, float] = WeakKeyDictionary()


def why_not(app: Celery) -> str:
    """Empty if workers can be told anything."""
    if not broker_on(app.connection_for_write()).has_fanout:
        return "this broker has no broadcast"
    return "" if app.conf.worker_enable_remote_control else "remote control is turned off"


def tell_closed(app: Celery, marks: Sequence[int]) -> None:
    """Tries once. Celery's own broadcast would wait for the broker for ever."""
    began = time.monotonic()
    try:
        if marks and began >= _quiet_until.get(app, 0) and not why_not(app):
            _ping(app, {CLOSED: marks[:MOST]})
    except STEERING:
        raise
    except Exception:
        logger.debug("Could not tell the workers of a cancel", exc_info=True)
    # With no error too: a RabbitMQ that blocks publishers only holds up the close.
    if (waited := time.monotonic() - began) > _SLOW:
        _quiet_until[app] = began + _BACK_OFF * waited


def _ping(app: Celery, arguments: dict[str, object]) -> None:
    mailbox = app.control.mailbox
    with impatient_connection(app, app.conf.broker_write_url) as connection:
        Producer(connection, mailbox.exchange).publish(
            {"method": "ping", "arguments": arguments, "destination": None},
            serializer=mailbox.serializer,
        )
