"""A worker's presence on Redis: a subscription to a channel of its own."""

import re
from typing import Any

from redis import VERSION, ConnectionPool
from redis.exceptions import RedisError, ResponseError

from failwell.errors import JournalUnavailable
from failwell.store.presence import KEPT_FOR, Presence
from failwell.store.redis.link import RedisConnections

#: In RESP3, which redis-py speaks from 5 on, a subscription's replies are pushed.
_PUSHED = {"push_request": True} if VERSION >= (5,) else {}


class RedisPresence(Presence):
    def __init__(self, worker_id: str, pool: ConnectionPool, prefix: str) -> None:
        super().__init__(worker_id)
        self._pool, self._link, self._prefix = pool, RedisConnections(pool), f"{prefix}present:"
        self._line: Any = None

    def _call(self, *parts: object) -> Any:
        """``None`` for a command that the server does not allow."""
        try:
            return self._link.call(*(str(part).encode() for part in parts))
        except ResponseError:
            return None
        except (RedisError, OSError) as error:
            raise JournalUnavailable(f"{type(error).__name__}: {error}") from error

    def close(self) -> None:
        if self._line:
            self._line.disconnect()
        self._link.disconnect()

    def _connect(self) -> bool:
        self._line = self._pool.connection_class(**self._pool.connection_kwargs)
        try:
            self._line.connect()
            self._line.send_command("SUBSCRIBE", self._prefix + self.worker_id, check_health=False)
            self._line.read_response(**_PUSHED)
        except (RedisError, OSError):
            return False
        return True

    def _answers(self) -> bool:
        try:
            self._line.send_command("PING", check_health=False)
            self._line.read_response(**_PUSHED)
        except (RedisError, OSError):
            return False
        return True

    def _is_connected(self, worker_id: str) -> bool:
        counts = self._call("PUBSUB", "NUMSUB", self._prefix + worker_id)
        return bool(counts and counts[1])

    def _server_start(self) -> str:
        found = re.search(rb"run_id:(\w+)", self._call("INFO", "server") or b"")
        return found[1].decode() if found else ""

    def _read(self, name: str) -> str:
        return str((self._call("GET", self._prefix + name) or b"").decode(errors="replace"))

    def _write(self, name: str, value: str) -> None:
        if value:
            self._call("SET", self._prefix + name, value, "EX", KEPT_FOR)
        else:
            self._call("DEL", self._prefix + name)
