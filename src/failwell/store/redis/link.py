"""Round trips to Redis, on redis-py's connections but without the cost of its client."""

import os
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha1
from typing import Any

from redis import ConnectionPool, exceptions


class Script:
    def __init__(self, source: str) -> None:
        self.source = source.encode()
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


def pack(parts: Sequence[bytes]) -> bytes:
    sized: list[object] = [None] * (2 * len(parts))
    sized[::2], sized[1::2] = map(len, parts), parts
    return _template(len(parts)) % tuple(sized)


@lru_cache(maxsize=32)
def _template(parts: int) -> bytes:
    return b"*%d\r\n" % parts + b"$%d\r\n%b\r\n" * parts


class RedisConnections:
    """Safe across threads, greenlets and forks."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._idle: list[Any] = []
        self._pid = os.getpid()

    def run(self, script: Script, *args: bytes, keys: int = 0) -> Any:
        try:
            return self.call(b"EVALSHA", script.sha, b"%d" % keys, *args)
        except exceptions.NoScriptError:
            return self.call(b"EVAL", script.source, b"%d" % keys, *args)

    def call(self, *parts: bytes) -> Any:
        """Only for commands that are safe to repeat."""
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        command = [pack(parts)]
        try:
            connection = self._idle.pop()
        except IndexError:
            pass
        else:
            try:
                return self._exchange(connection, command)
            except exceptions.ConnectionError:
                # The server closed it while it was idle, and most likely its fellows too.
                self.disconnect()
        return self._exchange(self._connect(), command)

    def line(self) -> Any:
        """A connection for the caller to keep."""
        return self._connect()

    def everywhere(self) -> "list[RedisConnections]":
        """A new link to each of the server's nodes."""
        return [RedisConnections(self._pool)]

    def _connect(self) -> Any:
        connection = self._pool.connection_class(**self._pool.connection_kwargs)
        # Sending would connect too, but without asking Sentinel where the master is.
        connection.connect()
        return connection

    def _exchange(self, connection: Any, command: list[bytes]) -> Any:
        try:
            connection.send_packed_command(command, check_health=False)
            reply = connection.read_response(disable_decoding=True)
        except exceptions.NoScriptError:
            self._idle.append(connection)
            raise
        except BaseException:
            # A time limit can strike between the send and the read.
            connection.disconnect()
            raise
        self._idle.append(connection)
        return reply

    def disconnect(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.disconnect()
