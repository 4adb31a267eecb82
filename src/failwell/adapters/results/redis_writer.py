"""Stores results on Redis in fewer round trips than Celery, which pays for most of the journal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from kombu.utils.encoding import bytes_to_str, ensure_bytes
from redis.exceptions import RedisError, ResponseError

from failwell.adapters import compat
from failwell.store.redis.link import RedisConnections, Script

#: Gives any result that is there already. Its key and arguments come last, since it also goes
#: before Celery's script for a chord's member.
_STORE_FIRST = """
local key, value, expires = KEYS[#KEYS], ARGV[#ARGV - 1], ARGV[#ARGV]
local expiry = expires == '0' and {} or {'EX', expires}
if not redis.call('SET', key, value, 'NX', unpack(expiry)) then return redis.call('GET', key) end
redis.call('PUBLISH', key, value)
"""
_STORE_IF_NEW = Script(_STORE_FIRST)

#: A task's key, what Celery would store there, and for how many seconds; 0 for ever.
Entry = tuple[bytes, bytes, int]


class _Unstored(NamedTuple):
    step_id: str
    value: object
    request: Context
    entry: Entry


#: A member's result, until the script has taken it.
_unstored: ContextVar[list[_Unstored] | None] = ContextVar("failwell_unstored", default=None)


class Writer:
    def __init__(self, backend: Backend, enabled: bool) -> None:
        self._backend = backend
        self._bare = compat.KNOWS_RESULT_FIELDS and not backend.app.conf.result_extended
        #: ``None`` where Celery must do the storing.
        self.link = RedisConnections(backend.client.connection_pool) if enabled else None

    def success(self, step_id: str, value: object, request: Context) -> Entry:
        encoded = self._backend.encode_result(value, states.SUCCESS)
        return self._entry(step_id, encoded, states.SUCCESS, None, request)

    def _entry(
        self, step_id: str, result: object, state: str, trace: str | None, request: Context | None
    ) -> Entry:
        backend = self._backend
        if state in states.READY_STATES and request and self._bare:
            meta = self._final_meta(result, state, trace, request)
        else:
            meta = backend._get_result_meta(
                result=result, state=state, traceback=trace, request=request
            )
        meta["task_id"] = bytes_to_str(step_id)
        expires = backend.expires
        if state == states.FAILURE:
            expires = getattr(backend, "failure_expires", expires)
        value = ensure_bytes(backend.encode(meta))
        return backend.get_key_for_task(step_id), value, int(expires or 0)

    def _final_meta(
        self, result: object, state: str, trace: str | None, request: Context
    ) -> dict[str, Any]:
        """As ``_get_result_meta``, whose ways to the time and to one setting are slow."""
        meta = {
            "status": state,
            "result": result,
            "traceback": trace,
            "children": self._backend.current_task_children(request),
            "date_done": compat.date_done(self._backend.app).isoformat(),
        }
        if group := getattr(request, "group", None):
            meta["group_id"] = group
        if parent := getattr(request, "parent_id", None):
            meta["parent_id"] = parent
        return meta

    def store(
        self, step_id: str, result: object, state: str, trace: str | None, request: Context | None
    ) -> bool:
        """Celery's read and write in one. False if Celery must do it after all."""
        if (link := self.link) is None:
            return False
        key, value, expires = self._entry(step_id, result, state, trace, request)
        try:
            old = link.run(_STORE_IF_NEW, key, value, b"%d" % expires, keys=1)
        except ResponseError:
            self.link = None  # This server takes no scripts.
            return False
        except (RedisError, OSError):
            return False  # Celery has its own policy for retries.
        if old and self._backend.decode(old)["status"] != states.SUCCESS:
            self._backend._set_with_state(key, value, state)
        return True

    @contextmanager
    def with_count(self, step_id: str, value: object, request: Context) -> Iterator[None]:
        """Celery's own code goes on to the script below, which takes the result along."""
        entry = self.success(step_id, value, request)
        reset = _unstored.set([_Unstored(step_id, value, request, entry)])
        try:
            yield
        finally:
            _unstored.reset(reset)

    def storing_first(self, plain: Any) -> Callable[..., Any]:
        """Celery 5.7's own script for a chord's member, made to store its result too."""
        script = Script(_STORE_FIRST + plain.script)

        def run(keys: list[bytes], args: list[Any], client: Any) -> Any:
            if unstored := _unstored.get():
                step_id, result, request, (key, value, expires) = unstored.pop()
                link, given = self.link, (*args, value, expires)
                values = [arg if isinstance(arg, bytes) else str(arg).encode() for arg in given]
                with suppress(RedisError, OSError):  # Celery has its own policy for retries.
                    reply = link and link.run(script, *keys, key, *values, keys=len(keys) + 1)
                    if isinstance(reply, list):
                        return reply
                self._backend.store_result(step_id, result, states.SUCCESS, request=request)
            return plain(keys=keys, args=args, client=client)

        return run
