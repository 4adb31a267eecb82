"""The Redis result backend."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from math import inf
from typing import Any

from celery import states
from celery.app.task import Context
from celery.result import GroupResult
from kombu.utils.encoding import bytes_to_str

from failwell.adapters import compat
from failwell.adapters.mixing import mix_into
from failwell.adapters.results.base import Member, Results, StoredResult, leaf_ids
from failwell.adapters.results.redis_overrides import (
    ConsumerOverrides,
    OlderRedisOverrides,
    RedisOverrides,
)
from failwell.adapters.results.redis_writer import Writer
from failwell.store.locate import RedisLocation
from failwell.store.redis.store import RedisStore

_CHORD_KEYS = (".j", ".t", ".s", ".d", ".c")
#: In seconds: the least time for which a header's shape stays once its join has begun.
_FOR_A_RECOUNT = 3600
_DONE = (b"done", "done")
#: A member's report as it is stored; where those are ordered, with its position.
_Entry = bytes | tuple[bytes, float]


def _place(request: Context) -> object:
    return "+inf" if request.group_index is None else request.group_index


def _name(request: Context) -> str:
    """By which Celery's script knows that a member has reported."""
    return f"{request.id}:{_place(request)}"


class RedisResults(Results):
    overrides = RedisOverrides if compat.REDIS_COUNTS_BY_SCRIPT else OlderRedisOverrides
    joins_reports = counts_chords = True
    batch_size = 1000

    @property
    def _is_stock(self) -> bool:
        """A subclass may store in its own way."""
        return bool(compat.plain_type(self.backend).__module__ == "celery.backends.redis")

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.backend, self._is_stock)

    def attach(self, hooks: type, below: type) -> None:
        super().attach(hooks, below)
        mix_into(self.backend.result_consumer, ConsumerOverrides)

    def journal_location(self) -> RedisLocation:
        params = dict(self.backend.connparams)
        options = dict(self.backend.app.conf.get("result_backend_transport_options") or {})
        sentinels = [(one["host"], one["port"]) for one in params.get("hosts", ())]
        return RedisLocation(params, options, sentinels)

    def ping(self) -> None:
        self.backend.client.ping()  # A read would keep trying.

    def read_many(self, step_ids: Sequence[str]) -> dict[str, StoredResult]:
        backend = self.backend
        values = backend.mget(list(map(backend.get_key_for_task, step_ids))) if step_ids else ()
        found = zip(step_ids, values, strict=True)
        return {name: StoredResult.of(backend.decode(value)) for name, value in found if value}

    def forget(self, step_ids: Sequence[str], request_of: Callable[[str], Context]) -> None:
        if self._is_stock and step_ids:
            self.backend.client.delete(*map(self.backend.get_key_for_task, step_ids))
        else:
            super().forget(step_ids, request_of)

    def clear_prefix(self, prefix: str) -> bool:
        for key in self.backend.client.scan_iter(f"{prefix}*", count=1000):
            self.backend.client.delete(key)
        return True

    def write_with_close(
        self, step_id: str, value: object, request: Context
    ) -> Callable[..., bool | None] | None:
        if not self.writer.link:
            return None
        entry = self.writer.success(step_id, value, request)
        return partial(RedisStore.close_with_result, result=entry)

    def write_with_count(
        self, step_id: str, value: object, request: Context
    ) -> AbstractContextManager[None] | None:
        if not (compat.REDIS_COUNTS_BY_SCRIPT and self.writer.link):
            return None
        return self.writer.with_count(step_id, value, request)

    def members(self, group: str, header: GroupResult | None) -> list[Member]:
        return [*map(self._member, self._entries(self.backend.client, group))]

    def _entries(self, client: Any, group: str, low: object = "-inf", high: object = "+inf") -> Any:
        """With ``result_chord_ordered`` off they are in a list, and have no positions."""
        key = self.backend.get_key_for_group(group, ".j")
        if self.backend._chord_zset:
            return client.zrangebyscore(key, low, high, withscores=True)
        return client.lrange(key, 0, -1)

    def _member(self, entry: _Entry) -> Member:
        packed, score = (entry[0], entry[1]) if self.backend._chord_zset else (entry, inf)
        _, step_id, state, result = self.backend.decode(packed)
        if state in states.EXCEPTION_STATES:
            result = self.backend.exception_to_python(result)
        return Member(step_id, None if score == inf else int(score), state, result)

    def put_back(self, header: GroupResult) -> None:
        """Makes a complete header's results agree with their reports.

        They may have expired; or a member that was given up has stored a success since.
        """
        backend, ids = self.backend, list(leaf_ids(header))
        expires = vars(backend).get("expires")
        with backend.client.pipeline(transaction=False) as pipe:
            self._entries(pipe, header.id)
            if expires:
                for step_id in ids:
                    pipe.expire(backend.get_key_for_task(step_id), expires)
                pipe.expire(backend.get_key_for_group(header.id), max(expires, _FOR_A_RECOUNT))
            entries, *renewed = pipe.execute()
        gone = {name for name, there in zip(ids, renewed, strict=False) if not there}
        for member in map(self._member, entries):
            if member.state in states.PROPAGATE_STATES and self.read(member.id).succeeded:
                backend.client.delete(backend.get_key_for_task(member.id))
                gone.add(member.id)
            if member.id in gone:
                backend.store_result(member.id, member.result, member.state)

    def count_is_spent(self, group: str) -> bool:
        return not self.backend.client.exists(self.backend.get_key_for_group(group, ".s"))

    def after_failure(self, group: str) -> None:
        if expires := vars(self.backend).get("expires"):
            with self.backend.client.pipeline(transaction=False) as pipe:
                for suffix in _CHORD_KEYS[:-1]:
                    pipe.expire(self.backend.get_key_for_group(group, suffix), expires)
                pipe.execute()

    def report_of(self, request: Context) -> StoredResult:
        for member in map(self._member, self._reports(request)):
            return StoredResult(member.state, member.result)
        return StoredResult(states.PENDING)

    def has_joined(self, group: str) -> bool:
        return self.backend.client.get(self.backend.get_key_for_group(group, ".c")) in _DONE

    def shut_out(self, request: Context) -> None:
        """The script drops a report from a member whose name it has."""
        backend, key = self.backend, self.backend.get_key_for_group(request.group, ".d")
        if compat.REDIS_COUNTS_BY_SCRIPT and backend.client.sadd(key, _name(request)):
            if self.has_joined(request.group):
                backend.client.srem(key, _name(request))  # A frozen chord may be sent again.
            elif backend.chord_expires:
                backend.client.expire(key, backend.chord_expires)

    def withdraw_failures(self, group: str) -> None:
        backend, key = self.backend, self.backend.get_key_for_group(group, ".d")
        found = ((self._member(entry), entry) for entry in self._entries(backend.client, group))
        if bad := {one.id: entry for one, entry in found if one.state in states.PROPAGATE_STATES}:
            with backend.client.pipeline() as pipe:
                self._remove(pipe, group, bad.values())
                for name in backend.client.smembers(key):
                    if bytes_to_str(name).rpartition(":")[0] in bad:
                        pipe.srem(key, name)
                pipe.execute()

    def before_recount(self, request: Context, state: str, value: object) -> None:
        backend, group = self.backend, request.group
        client = backend.client
        if not compat.REDIS_COUNTS_BY_SCRIPT:
            # A second ending would be counted beside the first.
            self._remove(client, group, self._reports(request)[:1])
            return
        if client.sismember(backend.get_key_for_group(group, ".d"), _name(request)):
            # The script would drop this report: the member has made one, or is shut out.
            earlier = self._reports(request)[:1]
            stands = any(self._member(one).state == states.SUCCESS for one in earlier)
            if state == states.FAILURE or not stands:
                self._replace_report(request, earlier, state, value)
        # That process has the join to itself for some seconds.
        key = backend.get_key_for_group(group, ".c")
        if client.get(key) not in (None, *_DONE):
            client.delete(key)

    def _reports(self, request: Context) -> list[_Entry]:
        entries = self._entries(self.backend.client, request.group, *[_place(request)] * 2)
        return [entry for entry in entries if self._member(entry).id == request.id]

    def _remove(self, client: Any, group: str, entries: Iterable[_Entry]) -> None:
        key = self.backend.get_key_for_group(group, ".j")
        for entry in entries:
            client.zrem(key, entry[0]) if self.backend._chord_zset else client.lrem(key, 1, entry)

    def _replace_report(
        self, request: Context, earlier: list[_Entry], state: str, value: object
    ) -> None:
        """In one write, since a join may be reading."""
        backend, key = self.backend, self.backend.get_key_for_group(request.group, ".j")
        entry = backend.encode([1, request.id, state, backend.encode_result(value, state)])
        with backend.client.pipeline() as pipe:
            self._remove(pipe, request.group, earlier)
            if backend._chord_zset:
                pipe.zadd(key, {entry: _place(request)})
            else:
                pipe.rpush(key, entry)
            if backend.chord_expires:
                pipe.expire(key, backend.chord_expires)
            pipe.execute()

    def forget_chord(self, group: str) -> None:
        self.backend.client.delete(*(self.backend.get_key_for_group(group, s) for s in _CHORD_KEYS))
