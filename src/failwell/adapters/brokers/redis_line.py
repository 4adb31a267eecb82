"""A worker's commands for each message, without the client that kombu makes for every one.

The commands and their errors are kombu's. Sparing that work pays for much of the journal.
"""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from celery import Celery
from kombu.messaging import Producer
from kombu.transport import redis as transport
from kombu.utils.json import dumps
from redis.exceptions import RedisError

from failwell.adapters.brokers.redis import key_prefix
from failwell.adapters.mixing import mix_into
from failwell.store.redis.link import pack

#: In seconds. Then a connection goes through its pool again, which may renew its credentials.
_KEPT_FOR = 1.0
#: A smaller pool has no connection to spare.
_SMALLEST_POOL = 4
_ANY_COMMAND = () if redis.VERSION >= (5, 3) else ("_",)
_MULTI, _EXEC = pack([b"MULTI"]), pack([b"EXEC"])
_ALL_DONE = re.compile(rb"\+OK\r\n(?:\+QUEUED\r\n)+\*\d+\r\n(?::\d+\r\n)+")


#: Its name, a key without the channel's prefix, and arguments.
Command = tuple[str, ...]
#: A connection, its pool, and until when it is kept.
_Lease = tuple[Any, Any, float]


def transact(channel: Any, *commands: Command) -> None:
    """For commands that are safe to repeat. After any trouble, kombu's client has its own go."""
    if not (line := _line_of(channel)) or not line.transact(commands):
        with channel.conn_or_acquire() as client, client.pipeline() as pipe:
            for command in commands:
                pipe.execute_command(*command)
            pipe.execute()


def _line_of(channel: Any) -> "_Line | None":
    line: _Line | None = vars(channel).get("failwell_line")
    if line is None and _is_plain(channel):
        line = channel.failwell_line = _Line(channel)
    return line


def _is_plain(channel: Any) -> bool:
    """False for a channel that may send in a way of its own."""
    kind = getattr(channel, "failwell_base", type(channel))
    return (
        kind in (transport.Channel, transport.SentinelChannel)
        and not channel.retry_on_timeout
        and (channel.max_connections or _SMALLEST_POOL) >= _SMALLEST_POOL
    )


class _Line:
    """One of a channel's connections, kept from one call to the next. Safe across threads."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._kept: list[_Lease] = []

    def send(self, command: Command) -> None:
        lease = connection, _, _ = self._take(checked=True)
        try:
            connection.send_packed_command([self._pack(command)])
            connection.read_response()
        except BaseException:
            self._discard(lease)
            raise
        self._keep(lease)

    def transact(self, commands: Sequence[Command]) -> bool:
        """False unless every command gave a number. Parsing that would cost more than the trip."""
        request = b"".join([_MULTI, *map(self._pack, commands), _EXEC])
        lease = connection, _, _ = self._take(checked=False)
        reply, lines = b"", 2 * len(commands) + 2
        try:
            with suppress(OSError):
                connection._sock.sendall(request)
                while more := connection._sock.recv(4096):
                    reply += more
                    if reply.count(b"\n") >= lines or b"-" in more:
                        break
        finally:
            done = bool(_ALL_DONE.fullmatch(reply)) and reply.count(b"\n") == lines
            (self._keep if done else self._discard)(lease)
        return done

    def _pack(self, command: Command) -> bytes:
        name, key, *rest = command
        return pack([*map(str.encode, (name, key_prefix(self._channel) + key, *rest))])

    def _take(self, checked: bool) -> _Lease:
        now, pool = time.monotonic(), self._channel.pool
        try:
            lease = connection, its_pool, until = self._kept.pop()
        except IndexError:
            pass
        else:
            # After a fork or a reconnect the channel has a new pool.
            if its_pool is pool:
                if now < until and connection._sock and (not checked or _is_sound(connection)):
                    return lease
                pool.release(connection)
        return pool.get_connection(*_ANY_COMMAND), pool, now + _KEPT_FOR

    def _keep(self, lease: _Lease) -> None:
        if self._kept:
            lease[1].release(lease[0])
        else:
            self._kept.append(lease)

    def _discard(self, lease: _Lease) -> None:
        connection, pool, _ = lease
        connection.disconnect()
        pool.release(connection)


def _is_sound(connection: Any) -> bool:
    """The pool's own test: there is nothing to read, not even that the server has hung up."""
    try:
        return not connection.can_read()
    except (RedisError, OSError):
        return False


class _Publishing:
    """Mixed into the channel of the producer that is kept."""

    def _put(self, queue: str, message: Any, **options: Any) -> None:
        channel: Any = self
        line = _line_of(channel)
        if not line or "_publish_batch" in options or getattr(channel, "_expires", None):
            super()._put(queue, message, **options)  # type: ignore[misc]
            return
        key = channel._q_for_pri(queue, channel._get_message_priority(message, reverse=False))
        line.send(("LPUSH", key, dumps(message)))


class _Kept:
    """A producer beside Celery's pool, which sets one up afresh for each message."""

    def __init__(self, app: Celery) -> None:
        self._app, self._from_pool = app, app.producer_or_acquire
        self._pid = 0
        self._producer: Producer | None = None

    def __call__(self, producer: Producer | None = None) -> Any:
        if self._pid != os.getpid():
            self._free, self._producer = threading.Lock(), None
            self._pid = os.getpid()
        mine = producer is None and self._free.acquire(blocking=False)
        return self if mine else self._from_pool(producer)

    def __enter__(self) -> Producer:
        self._producer = self._producer or Producer(self._app.connection_for_write())
        return self._producer

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            assert self._producer is not None
            channel = vars(self._producer)["_channel"]
            if kind:
                connection, self._producer = self._producer.connection, None
                with suppress(Exception):
                    connection.collect()
            elif not isinstance(channel, _Publishing) and _is_plain(channel):
                mix_into(channel, _Publishing)
        finally:
            self._free.release()


def keep_a_producer(app: Celery) -> None:
    """Not for an app that must be sparing with connections."""
    if (app.conf.broker_pool_limit or 0) >= _SMALLEST_POOL:
        vars(app).setdefault("producer_or_acquire", _Kept(app))
