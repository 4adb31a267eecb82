"""The Redis result backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial

from celery import states
from celery.app.task import Context
from celery.result import GroupResult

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
        backend, members = self.backend, []
        key = backend.get_key_for_group(group, ".j")
        if backend._chord_zset:
            entries = backend.client.zrange(key, 0, -1, withscores=True)
        else:
            entries = [(entry, float("inf")) for entry in backend.client.lrange(key, 0, -1)]
        for entry, score in entries:
            _, step_id, state, result = backend.decode(entry)
            if state in states.EXCEPTION_STATES:
                result = backend.exception_to_python(result)
            position = None if score == float("inf") else int(score)
            members.append(Member(step_id, position, state, result))
        return members

    def put_back(self, header: GroupResult) -> None:
        """Stores those of a complete header's results that have expired, from their reports."""
        backend, ids = self.backend, list(leaf_ids(header))
        if not (expires := vars(backend).get("expires")):
            return
        with backend.client.pipeline(transaction=False) as pipe:
            for step_id in ids:
                pipe.expire(backend.get_key_for_task(step_id), expires)
            pipe.expire(backend.get_key_for_group(header.id), max(expires, _FOR_A_RECOUNT))
            gone = {name for name, there in zip(ids, pipe.execute(), strict=False) if not there}
        for member in self.members(header.id, header) if gone else ():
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

    def before_recount(self, request: Context, state: str, value: object) -> None:
        backend = self.backend
        if compat.REDIS_COUNTS_BY_SCRIPT:
            if state == states.FAILURE:
                self._replace_report(request, state, value)
            # That process has the join to itself for some seconds.
            key = backend.get_key_for_group(request.group, ".c")
            if backend.client.get(key) not in (None, b"done", "done"):
                backend.client.delete(key)
        else:
            # A second ending would be counted beside the first.
            for entry in self._reports(request):
                backend.client.zrem(backend.get_key_for_group(request.group, ".j"), entry)

    def _reports(self, request: Context) -> list[bytes]:
        backend, place = self.backend, request.group_index
        if not backend._chord_zset or place is None:
            return []
        key = backend.get_key_for_group(request.group, ".j")
        entries = backend.client.zrangebyscore(key, place, place)
        return [entry for entry in entries if backend.decode(entry)[1] == request.id]

    def _replace_report(self, request: Context, state: str, error: object) -> None:
        """The script keeps a member's first report. In one write, since a join may be reading."""
        backend, key = self.backend, self.backend.get_key_for_group(request.group, ".j")
        if earlier := self._reports(request):
            entry = backend.encode([1, request.id, state, backend.encode_result(error, state)])
            with backend.client.pipeline() as pipe:
                pipe.zrem(key, *earlier).zadd(key, {entry: request.group_index})
                if backend.chord_expires:
                    pipe.expire(key, backend.chord_expires)
                pipe.execute()

    def forget_chord(self, group: str) -> None:
        self.backend.client.delete(*(self.backend.get_key_for_group(group, s) for s in _CHORD_KEYS))
