"""What the Redis result backend does differently with failwell."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from queue import Empty
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import ChordError
from celery.result import AsyncResult

from failwell.adapters.results.overrides import Overrides
from failwell.adapters.results.redis_writer import Writer

_counting = ContextVar("failwell_counting", default=False)


class RedisOverrides(Overrides):
    @property
    def chord_expires(self) -> Any:
        """A chord's count must outlast its slowest member, unless ``result_chord_expires`` says."""
        plain = super().chord_expires  # type: ignore[misc]
        return self._failwell_lasting(plain) if vars(self).get("_chord_expires") is None else plain

    def _failwell_lasting(self, expires: int | None) -> int | None:
        return expires and max(expires, self.failwell_longest_wait())

    def restore_group(self, group_id: str, *args: Any, **kwargs: Any) -> Any:
        """A header with a group in it is joined from stored results, which may have expired."""
        header = super().restore_group(group_id, *args, **kwargs)  # type: ignore[misc]
        if header is not None and self.failwell_is_joining(group_id):
            with self.failwell_contained("put back the results of", "chord", group_id):
                vars(self)["failwell_results"].put_back(header)
        return header

    @property
    def _failwell_writer(self) -> Writer:
        writer: Writer = vars(self)["failwell_results"].writer
        return writer

    @cached_property
    def _chord_part_return_script(self) -> Any:
        plain = super()._chord_part_return_script  # type: ignore[misc]
        return self._failwell_writer.storing_first(plain)

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Context | None = None,
        **more: Any,
    ) -> Any:
        if self.failwell_in_step():
            if self._failwell_writer.store(task_id, result, state, traceback, request):
                return result
        store = super()._store_result  # type: ignore[misc]
        return store(task_id, result, state, traceback, request=request, **more)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        """Celery 5.6 lets a group in a chord's header overwrite the chord's size with its own."""
        if not self.failwell_leads_into(group_id):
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


@contextmanager
def _counted(counting: bool) -> Iterator[None]:
    reset = _counting.set(counting)
    try:
        yield
    finally:
        _counting.reset(reset)


class OlderRedisOverrides(RedisOverrides):
    """Before Celery 5.7, a chord's keys go by the same ``expires`` as results."""

    @property
    def expires(self) -> Any:
        plain = vars(self).get("expires")
        return self._failwell_lasting(plain) if _counting.get() else plain

    @expires.setter
    def expires(self, seconds: Any) -> None:
        vars(self)["expires"] = seconds

    def apply_chord(self, *args: Any, **kwargs: Any) -> Any:
        with _counted(True):
            return super().apply_chord(*args, **kwargs)  # type: ignore[misc]

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        with _counted(True):
            super().set_chord_size(group_id, chord_size)

    def on_chord_part_return(self, *args: Any, **kwargs: Any) -> Any:
        with _counted(True):
            return super().on_chord_part_return(*args, **kwargs)  # type: ignore[misc]

    def _store_result(self, *args: Any, **kwargs: Any) -> Any:
        with _counted(False):
            return super()._store_result(*args, **kwargs)

    def remove_pending_result(self, result: Any) -> Any:
        """An earlier result object of this id, as it is collected, would end a later one's wait."""
        waiting = (one.get(result.id) for one in self._pending_results)  # type: ignore[attr-defined]
        if any(one is not None and one is not result for one in waiting):
            return result
        return super().remove_pending_result(result)  # type: ignore[misc]

    def _unpack_chord_result(self, entry: bytes, decode: Any, *args: Any, **kwargs: Any) -> Any:
        """Up to 5.5 the error does not have its cause, by which a stop is told from a failure."""
        try:
            return super()._unpack_chord_result(entry, decode, *args, **kwargs)  # type: ignore[misc]
        except ChordError as error:
            error.__cause__ = error.__cause__ or self.exception_to_python(decode(entry)[3])
            raise


class ConsumerOverrides:
    backend: Any

    def on_state_change(self, meta: dict[str, Any], message: Any) -> None:
        if message is not None and meta["status"] in states.PROPAGATE_STATES:
            # It may have waited in the socket since before a resume.
            meta = self.backend.failwell_results.meta(meta["task_id"])
            if meta["status"] not in states.READY_STATES:
                return
        super().on_state_change(meta, message)  # type: ignore[misc]
