"""What the Redis result backend needs beyond the others."""

from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from queue import Empty
from typing import Any

from celery import states
from celery.result import AsyncResult
from redis.exceptions import RedisError, ResponseError

from failwell.adapters import compat
from failwell.core.outcome import Succeeded
from failwell.engine import results
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.engine.step.outbox import Phase
from failwell.hooks.backend import BackendHooks, attempt_of
from failwell.store.redis.link import Link, Script
from failwell.store.redis.store import RedisStore

_STORE_IF_NEW = Script("""
local old = redis.call('GET', KEYS[1])
if old then return old end
if ARGV[2] == '0' then redis.call('SET', KEYS[1], ARGV[1])
else redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2]) end
redis.call('PUBLISH', KEYS[1], ARGV[1])
return false
""")

#: Goes before Celery's script for a chord's member. Its own keys and arguments come last.
_STORE_FIRST = """
do
  local key, value, expires = KEYS[#KEYS], ARGV[#ARGV - 1], ARGV[#ARGV]
  local expiry = expires == '0' and {} or {'EX', expires}
  if not redis.call('SET', key, value, 'NX', unpack(expiry)) then return false end
  redis.call('PUBLISH', key, value)
end
"""

#: A member's result, key, value and lifetime, until the script has taken them.
_unstored: ContextVar[list[Any] | None] = ContextVar("failwell_unstored", default=None)


class RedisHooks(BackendHooks):
    @cached_property
    def _failwell_link(self) -> Link | None:
        """``None`` for a subclass that stores in its own way."""
        backend: Any = self
        return Link(backend.client.connection_pool) if compat.is_stock_redis(self) else None

    @cached_property
    def _failwell_is_apps(self) -> bool:
        return self.failwell_context.app.backend is self

    @cached_property
    def failwell_bare_meta(self) -> bool:
        return compat.stores_bare_meta(self.failwell_context.app)

    def mark_as_done(
        self,
        task_id: str,
        result: Any,
        request: Any = None,
        store_result: bool = True,
        state: str = states.SUCCESS,
    ) -> None:
        """Saves a round trip: the result goes along with the write that would come after it."""
        attempt = attempt_of(task_id, request)
        if attempt and store_result and state == states.SUCCESS and self._failwell_first(attempt):
            if not request.chord:
                if self._failwell_store_and_close(attempt, result):
                    return
            elif request.group and compat.REDIS_COUNTS_BY_SCRIPT:
                self._failwell_store_and_count(attempt, result)
                return
        super().mark_as_done(task_id, result, request, store_result, state)

    def _failwell_first(self, attempt: Attempt) -> bool:
        """Whether this is most likely the first result under its id."""
        if (
            attempt.record.attempt_number
            or getattr(attempt.delivery.task, "track_started", False)
            or attempt.live_request.ignore_result
        ):
            return False
        return attempt.outbox.phase is Phase.ONWARD and self._failwell_link is not None

    def _failwell_success(self, attempt: Attempt, result: Any) -> tuple[bytes, bytes, int]:
        backend: Any = self
        stored = backend.encode_result(result, states.SUCCESS)
        return compat.redis_result(
            self, attempt.id, stored, states.SUCCESS, None, attempt.live_request
        )

    def _failwell_store_and_close(self, attempt: Attempt, result: Any) -> bool:
        """Only where results and journal share a server."""
        shared = attempt.context.settings.backend is None and self._failwell_is_apps
        if not (shared and attempt.verdict):
            return False
        write = partial(
            RedisStore.close_with_result, result=self._failwell_success(attempt, result)
        )
        return conclude(attempt, Succeeded(write))

    def _failwell_store_and_count(self, attempt: Attempt, result: Any) -> None:
        """Celery's own code goes on to the script below, which takes the result along."""
        unstored = [(result, *self._failwell_success(attempt, result))]
        reset = _unstored.set(unstored)
        try:
            super().mark_as_done(attempt.id, result, attempt.live_request, False, states.SUCCESS)
        finally:
            _unstored.reset(reset)

    @cached_property
    def _chord_part_return_script(self) -> Any:
        """Celery 5.7's own script for a chord's member, which now stores its result too."""
        backend: Any = self
        plain = super()._chord_part_return_script  # type: ignore[misc]
        script = Script(_STORE_FIRST + plain.script)

        def run(keys: list[bytes], args: list[Any], client: Any) -> Any:
            attempt, link = Attempt.current(), self._failwell_link
            if attempt and (unstored := _unstored.get()):
                result, key, value, expires = unstored.pop()
                given = (*args, value, expires)
                values = [arg if isinstance(arg, bytes) else str(arg).encode() for arg in given]
                with suppress(RedisError, OSError):  # Celery has its own policy for retries.
                    if reply := link and link.run(script, *keys, key, *values, keys=len(keys) + 1):
                        return reply
                backend.store_result(
                    attempt.id, result, states.SUCCESS, request=attempt.live_request
                )
            return plain(keys=keys, args=args, client=client)

        return run

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **more: Any,
    ) -> Any:
        """Celery's read and write in one round trip, which pays for most of the journal."""
        backend: Any = self
        if Attempt.current() and (link := self._failwell_link):
            key, value, expires = compat.redis_result(
                self, task_id, result, state, traceback, request
            )
            try:
                old = link.run(_STORE_IF_NEW, key, value, b"%d" % expires, keys=1)
            except ResponseError:
                self._failwell_link = None  # This server takes no scripts.
            except (RedisError, OSError):
                pass  # Celery has its own policy for retries.
            else:
                if old and backend.decode(old)["status"] != states.SUCCESS:
                    compat.redis_overwrite(self, key, value, state)
                return result
        store = super()._store_result  # type: ignore[misc]
        return store(task_id, result, state, traceback, request=request, **more)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        """Celery 5.6 lets a group in a chord's header overwrite the chord's size with its own."""
        attempt = Attempt.current()
        leaves = attempt.following().leaves if attempt else ()
        if not any(leaf.chord_slot and leaf.chord_slot.group == group_id for leaf in leaves):
            super().set_chord_size(group_id, chord_size)  # type: ignore[misc]

    def _add_pending_result(self, task_id: str, result: Any, weak: bool = False) -> None:
        """Celery 5.6 tells only the first result object of an id, and a resume makes a second."""
        for waiting in self._pending_results:  # type: ignore[attr-defined]
            first = waiting.get(task_id)
            if isinstance(first, AsyncResult) and first is not result and not first._cache:
                first.on_ready.then(lambda done: result._maybe_set_cache(done._cache))
        super()._add_pending_result(task_id, result, weak)  # type: ignore[misc]

    def _maybe_resolve_from_buffer(self, result: Any) -> None:
        """A failure that was published earlier may since have been resumed."""
        meta = self._pending_messages.take(result.id)  # type: ignore[attr-defined]
        if meta["status"] in states.PROPAGATE_STATES:
            raise Empty
        result._maybe_set_cache(meta)


class ConsumerHooks:
    backend: Any

    def on_state_change(self, meta: dict[str, Any], message: Any) -> None:
        if message is not None and meta["status"] in states.PROPAGATE_STATES:
            # It may have waited in the socket since before a resume.
            meta = results.meta_of(self.backend, meta["task_id"])
            if meta["status"] not in states.READY_STATES:
                return
        super().on_state_change(meta, message)  # type: ignore[misc]
