"""Redis as the broker."""

import re
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakSet

from celery import Celery, signals
from kombu.entity import Queue
from kombu.messaging import Consumer
from kombu.utils.imports import symbol_by_name

from failwell.adapters.brokers.base import Broker, Glance
from failwell.core.ticket import digest
from failwell.store.locate import RedisLocation, with_tls_names

if TYPE_CHECKING:
    from failwell.adapters.brokers.unacked import Unacked

#: Between a queue's name and a priority: kombu's own, and the one that Celery's manual suggests.
_SEPARATORS = ("\x06\x16", ":")
#: In seconds. By default a ``BRPOP`` lasts for one.
_LAST_POLL = 2


def key_prefix(channel: Any) -> str:
    """kombu takes ``None`` for no prefix too."""
    return channel.global_keyprefix or ""


class RedisBroker(Broker):
    first_priority = 0

    def unacked(self, namespace: str, worker_id: str) -> "Unacked":
        from failwell.adapters.brokers.unacked import Unacked

        return Unacked(self.journal_location(), namespace, worker_id)

    def tolerate_outages(self, channel: Any, earlier: WeakSet[Any]) -> None:
        from failwell.adapters.brokers.unacked import tolerate_outages

        tolerate_outages(channel, earlier)

    def stop_consuming(self, consumer: Consumer) -> None:
        """Redis may yet answer the last ``BRPOP``, which kombu reads only after the last task.

        Until then that message is in no queue, and a kill or an outage would lose it.
        """
        channel: Any = consumer.channel
        consumer.cancel()  # So kombu puts it back.
        with suppress(Empty, *self.connection.connection_errors):
            if channel._in_poll and channel.client.connection.can_read(_LAST_POLL):
                channel._brpop_read()

    def prepare_to_publish(self, app: Celery) -> None:
        from failwell.adapters.brokers.redis_line import keep_a_producer

        keep_a_producer(app)

    def needs_declare(self, options: Mapping[str, Any]) -> bool:
        """kombu copies a queue for each message, only to find that it has declared it.

        A reconnect in mid-publish would declare it again, which a direct queue does not need.
        """
        queue = options.get("queue")
        return not (
            type(queue) is Queue
            and not signals.before_task_publish.receivers  # They are shown what is declared.
            and getattr(queue.exchange, "type", None) == "direct"
            and not options.get("exchange")
            and hash(queue) in self.connection.declared_entities
        )

    def _client(self) -> tuple[Any, Any]:
        """kombu's own client puts its key prefix on only some commands."""
        import redis

        channel: Any = self.connection.default_channel
        return channel, redis.Redis(connection_pool=channel.pool)

    def glance(self, queue: str) -> Glance:
        channel, client = self._client()
        own = [channel._q_for_pri(queue, priority) for priority in channel.priority_steps]
        # A service with other priority steps puts a message that it retries in a list of its own.
        others = {f"{queue}{sep}{n}" for sep in (channel.sep, *_SEPARATORS) for n in range(1, 10)}
        with client.pipeline(transaction=False) as calls:
            for name in (*own, *sorted(others.difference(own))):
                calls.llen(key_prefix(channel) + name)
                calls.lindex(key_prefix(channel) + name, -1)
            found = calls.execute(raise_on_error=False)
        for error in found[: 2 * len(own)]:
            if isinstance(error, Exception):
                raise error
        # A name that was only guessed may be forbidden, or no list.
        found = [0 if isinstance(one, Exception) else one for one in found]
        return Glance(sum(found[::2]), None, digest(*found[1::2]))

    def queues(self) -> set[str]:
        channel, client = self._client()
        start = key_prefix(channel) + channel.keyprefix_queue % ""
        pattern = re.sub(r"([][*?\\])", r"\\\1", start) + "*"
        exchanges = (
            name
            for name in client.scan_iter(pattern, count=10_000)
            if not name.endswith((b".pidbox", b"celeryev"))
        )
        bindings = (one for name in exchanges for one in client.smembers(name))
        return {one.decode(errors="replace").rpartition(channel.sep)[2] for one in bindings}

    def remove_queue(self, name: str) -> None:
        _, client = self._client()
        for key in client.scan_iter(f"{name}:*", count=1000):
            client.delete(key)

    def journal_location(self) -> RedisLocation:
        import redis

        broker = self.connection
        params = {
            "db": int(str(broker.virtual_host or "").strip("/") or 0),
            "username": broker.userid,
            "password": broker.password,
        }
        if provider := getattr(broker, "credential_provider", None):
            made = symbol_by_name(provider)() if isinstance(provider, str) else provider
            params = {"db": params["db"], "credential_provider": made}
        options, host = dict(broker.transport_options or {}), broker.hostname or "127.0.0.1"
        tls = with_tls_names(dict(broker.ssl)) if isinstance(broker.ssl, dict) else {}
        if broker.transport_cls == "sentinel":
            urls = [urlsplit(url) for url in broker.alt]
            hosts = [(url.hostname or host, url.port or 26379) for url in urls]
            params |= tls | ({"ssl": True} if tls else {})
            return RedisLocation(params, options, hosts or [(host, broker.port or 26379)])
        if host.startswith("socket://"):
            unix = redis.UnixDomainSocketConnection
            params |= {"connection_class": unix, "path": urlsplit(host).path}
        else:
            params |= {"host": host, "port": broker.port or 6379}
            if tls or broker.transport_cls == "rediss":
                params |= tls | {"connection_class": redis.SSLConnection}
        return RedisLocation(params, options)
