"""Redis Cluster. A namespace is one slot, so a connection to that slot's primary is enough."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from redis import ConnectionPool, exceptions

from failwell.store.redis.link import RedisConnections, Script, pack

T = TypeVar("T")

Node = tuple[str, int]

#: In seconds: between two tries of a slot that is moving.
_REST = 0.05
_ELSEWHERE = re.compile(r"(MOVED|ASK|TRYAGAIN|CLUSTERDOWN|MASTERDOWN) (.*)")
#: These name no key, so any node would answer them for itself.
_KEYLESS = tuple(pack([name]).removeprefix(b"*1") for name in (b"PUBSUB", b"INFO"))


def _reply(error: Exception) -> tuple[str, str]:
    """What a node said in place of serving a slot. From 5 on, redis-py has a class for each."""
    name = type(error).__name__.removesuffix("Error").upper()
    found = _ELSEWHERE.match(str(error)) or _ELSEWHERE.match(f"{name} {error}")
    return (found[1], found[2]) if found else ("", "")


@cache
def _with_a_spare_key(script: Script) -> Script:
    return Script("table.remove(KEYS)\n" + script.source.decode())


def _ask(connection: Any, *parts: bytes) -> Any:
    connection.send_packed_command([pack(parts)], check_health=False)
    return connection.read_response(disable_decoding=True)


class ClusterConnections(RedisConnections):
    def __init__(self, pool: ConnectionPool, prefix: str, nodes: list[Node]) -> None:
        """``nodes`` is shared by a process's links, and kept with the likeliest primary first."""
        super().__init__(pool)
        options = pool.connection_kwargs
        self._seed = options["host"], int(options.get("port") or 6379)
        self._nodes, self._patience = nodes, options["socket_timeout"]
        self._absent = f"{prefix}absent".encode()
        if not nodes:
            nodes.append(self._seed)

    def run(self, script: Script, *args: bytes, keys: int = 0) -> Any:
        """While a slot moves, a script that empties a key is stopped half-way at its next use.

        A node does not begin a script there if it lacks one of its keys, so each names such a key.
        """
        parts = (*args[:keys], self._absent, *args[keys:])
        return super().run(_with_a_spare_key(script), *parts, keys=keys + 1)

    def call(self, *parts: bytes) -> Any:
        return self._on_primary(partial(super().call, *parts))

    def line(self) -> Any:
        return self._on_primary(lambda: self._checked(self._connect()))

    def everywhere(self) -> list[RedisConnections]:
        kind, options = self._pool.connection_class, self._pool.connection_kwargs
        places: list[Any] = [options | {"host": host, "port": port} for host, port in self._nodes]
        return [RedisConnections(ConnectionPool(connection_class=kind, **one)) for one in places]

    def _checked(self, connection: Any) -> Any:
        """Any node but the primary answers a command that has a key with a redirection."""
        try:
            _ask(connection, b"EXISTS", self._absent)
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _exchange(self, connection: Any, command: list[bytes]) -> Any:
        if command[0].startswith(_KEYLESS, len(b"*1")):
            self._checked(connection)
        return super()._exchange(connection, command)

    def _connect(self) -> Any:
        """Also learns the other nodes, who will know this one's successor."""
        host, port = self._nodes[0]
        options = self._pool.connection_kwargs | {"host": host, "port": port}
        connection = self._pool.connection_class(**options)
        connection.connect()
        with suppress(exceptions.ResponseError):  # It is not allowed, or this is no cluster.
            shards = _ask(connection, b"CLUSTER", b"SLOTS")
            named = (node for shard in shards for node in shard[2:] if node[0] != b"?")
            others = [((node[0] or b"").decode() or host, int(node[1])) for node in named]
            # In the order that they had, which puts those that failed last.
            known = [node for node in self._nodes if node in others]
            self._nodes[:] = dict.fromkeys([(host, port), *known, *others, self._seed])
        return connection

    def _on_primary(self, action: Callable[[], T]) -> T:
        """Waits for a slot that moves. For a primary that is down, it asks each node once."""
        until, failed = time.monotonic() + self._patience, dict[Node, Exception]()
        while True:
            node = self._nodes[0]
            try:
                return action()
            except (exceptions.RedisError, OSError) as error:
                code, detail = _reply(error)
                if isinstance(error, exceptions.ResponseError) and not code:
                    raise
                self.disconnect()
                if code == "MOVED":
                    host, _, port = detail.partition(" ")[2].rpartition(":")
                    self._nodes[:] = dict.fromkeys([(host or node[0], int(port)), *self._nodes])
                elif code in ("ASK", "TRYAGAIN"):
                    time.sleep(_REST)
                else:
                    failed[node] = error
                    self._nodes[:] = [*(one for one in self._nodes if one != node), node]
                if self._nodes[0] in failed or time.monotonic() > until:
                    why = next(iter(failed.values()), "its slot is moving to another shard")
                    raise exceptions.ConnectionError(str(why)) from error
