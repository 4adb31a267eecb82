"""A worker's presence on Redis: a subscription to a channel of its own.

A node counts only its own subscribers. So on a cluster all subscribe, and ask, at the primary of
the namespace's slot, and a subscription that is left on another node counts as broken.
"""

import re
from typing import Any

from redis.exceptions import RedisError, ResponseError

from failwell.errors import JournalUnavailable
from failwell.store.presence import KEPT_FOR, Presence
from failwell.store.redis.access.keyspace import Keyspace
from failwell.store.redis.access.rights import PUSHED


class RedisPresence(Presence):
    def __init__(self, worker_id: str, keys: Keyspace) -> None:
        super().__init__(worker_id)
        self._keys = keys
        self._line: Any = None
        self._channel = ""

    @property
    def _prefix(self) -> str:
        return f"{self._keys.prefix}present:"

    def _call(self, *parts: object) -> Any:
        """``None`` for a command that the server does not allow."""
        try:
            return self._keys.link.call(*(str(part).encode() for part in parts))
        except (RedisError, OSError) as error:
            if isinstance(error, ResponseError) and not str(error).startswith("BUSY"):
                return None
            raise JournalUnavailable(f"{type(error).__name__}: {error}") from error

    def close(self) -> None:
        if self._line:
            self._line.disconnect()
        self._keys.link.disconnect()

    def _connect(self) -> bool:
        self._channel = self._prefix + self.worker_id
        # Without INFO, a newcomer cannot tell that no restart has closed the others' connections.
        self._broken = self._broken or not self._server_start()
        try:
            self._line = self._keys.link.line()
            self._line.send_command("SUBSCRIBE", self._channel, check_health=False)
            self._line.read_response(**PUSHED)
        except (RedisError, OSError):
            return False
        return True

    def _answers(self) -> bool:
        if self._channel != self._prefix + self.worker_id:
            return False  # The journal has since been begun under the other prefix.
        try:
            self._line.send_command("PING", check_health=False)
            self._line.read_response(**PUSHED)
        except (RedisError, OSError):
            return False
        return not self._keys.clustered or self._subscribers(self.worker_id) != 0

    def _subscribers(self, worker_id: str) -> int | None:
        counts = self._call("PUBSUB", "NUMSUB", self._prefix + worker_id)
        return int(counts[1]) if counts else None

    def _is_connected(self, worker_id: str) -> bool:
        return bool(self._subscribers(worker_id))

    def _server_start(self) -> str:
        found = re.search(rb"run_id:(\w+)", self._call("INFO", "server") or b"")
        return found[1].decode() if found else ""

    def _read(self, name: str) -> str:
        return str((self._call("GET", self._prefix + name) or b"").decode(errors="replace"))

    def _write(self, name: str, value: str) -> None:
        if value and name == self.worker_id and not self._answers():
            return  # The epoch may be a server's that has never had its connection.
        if value:
            self._call("SET", self._prefix + name, value, "EX", KEPT_FOR)
        else:
            self._call("DEL", self._prefix + name)
