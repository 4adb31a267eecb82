"""What a namespace's keys start with. That depends on the server, which is asked at first use.

Only its answer decides: while it gives none, no key is used.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from redis import ConnectionPool
from redis.exceptions import NoPermissionError, RedisError, ResponseError

from failwell.errors import JournalUnavailable
from failwell.store.locate import RedisLocation
from failwell.store.redis.access import rights
from failwell.store.redis.access.cluster import ClusterConnections
from failwell.store.redis.calls import Calls
from failwell.store.redis.link import RedisConnections

T = TypeVar("T")


class _OnFirstUse(Generic[T]):
    """Gives way to an attribute of its name. Up to Python 3.11, ``cached_property`` holds one lock
    for all instances, so a task would wait for a more patient caller, or a fork inherit it."""

    def __init__(self, find: Callable[["Keyspace"], T]) -> None:
        self._find = find

    def __get__(self, keyspace: "Keyspace", owner: type) -> T:
        return self._find(keyspace)


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        raise JournalUnavailable(f"{type(error).__name__}: {error}") from error


def _denied(rules: str) -> JournalUnavailable:
    return JournalUnavailable(
        f"Redis refuses what the journal needs. Grant its user {rules}, on Redis 6.2 or later, or "
        "set failwell_backend to another server"
    )


class Keyspace(Calls):
    """Reading ``prefix`` raises ``JournalUnavailable`` until it is known, and sets ``link``."""

    def __init__(
        self, location: RedisLocation, namespace: str, timeout: float, writes_runs: bool = True
    ) -> None:
        self._location, self._namespace, self._writes_runs = location, namespace, writes_runs
        self._pool: ConnectionPool = location.pool(timeout)
        self.link = self._plain = RedisConnections(self._pool)

    def _open(self) -> str:
        location = self._location
        with _reaching():
            prefix = location.prefixes.get(self._namespace) or self._choose()
            link = self._link_to(prefix)
            if self._writes_runs and not location.has_rights:
                if rules := rights.lacking(link, prefix):
                    raise _denied(rules)
                location.note_rights()
        if self.link is not link:
            self.link.disconnect()
        self.link = link
        if location.prefixes.get(self._namespace) == prefix:
            vars(self)["prefix"] = prefix
            vars(self)["own_slot"] = self._has_own_slot()
        return prefix

    def _has_own_slot(self) -> bool:
        return self.clustered and "{" in self.prefix.removeprefix(self._location.starts[0])

    prefix = _OnFirstUse(_open)
    own_slot = _OnFirstUse(_has_own_slot)

    def _link_to(self, prefix: str) -> RedisConnections:
        if "{" in prefix and not self._location.single and "host" in self._pool.connection_kwargs:
            return ClusterConnections(self._pool, prefix, self._location.nodes)
        return self._plain

    def _choose(self) -> str:
        """Of the prefixes that this user may use, the first with a journal, or else the first."""
        usable = self._usable()
        used = self._with_a_journal(usable) if usable[1:] else usable
        # While neither is in use, a process that may use only the second could still begin it.
        if used:
            self._location.prefixes[self._namespace] = used[0]
        return (used or usable)[0]

    def _with_a_journal(self, prefixes: list[str]) -> list[str]:
        return [one for one in prefixes if self._ask(one, "GET", f"{one}format")]

    def _usable(self) -> list[str]:
        location, namespace = self._location, self._namespace
        usable, refused = [], ""
        if "{" in location.prefix(namespace):  # Such keys suit either kind of server.
            try:
                self._plain.call(b"CLUSTER", b"SLOTS")
            except ResponseError as error:
                if "cluster support disabled" in str(error):
                    location.note_single()
        for start in location.starts:
            try:
                prefix = location.prefix(namespace, start)
                if not self._is_one_slot(prefix):
                    prefix = location.prefix(namespace, start, tagged=True)
                    if not self._is_one_slot(prefix):
                        raise JournalUnavailable("On a cluster, global_keyprefix must not have {}")
                usable.append(prefix)
            except NoPermissionError as error:
                command = re.search(r"'(\S+)' command", str(error))
                refused = f"+{command[1]}" if command else f"~{start}failwell:*"
        if not usable:
            raise _denied(refused)
        return usable

    def _is_one_slot(self, prefix: str) -> bool:
        """An empty script, since proxies split other commands, and a user may lack ``CLUSTER``."""
        try:
            # With no hash tag, two keys that differ in their last bit are never in one slot.
            self._ask(prefix, "EVAL", "return", "2", f"{prefix}0", f"{prefix}1")
        except ResponseError as error:
            if "same slot" not in str(error):
                raise
            return False
        return True

    def _ask(self, prefix: str, *parts: str) -> object:
        link = self._link_to(prefix)
        try:
            return link.call(*map(str.encode, parts))
        finally:
            if link is not self._plain:
                link.disconnect()

    @property
    def clustered(self) -> bool:
        return bool(self.prefix) and self.link is not self._plain

    def advice(self) -> list[tuple[str, str]]:
        with _reaching():
            prefix = self.prefix
            self.link.disconnect()
            found = [
                (f"The journal's Redis refuses a command, so {loss}.", f"Grant its user {rules}")
                for loss, rules in rights.advice(self.link, prefix, self.clustered)
            ]
            for other in self._with_a_journal([one for one in self._usable() if one != prefix]):
                split = f"This app has a second journal, under {other}, whose runs are not seen."
                fix = f"Grant all of its Redis users ~{prefix}* &{prefix}*, and restart them. Then"
                found.append((split, f"{fix} delete {other}*"))
            return found
