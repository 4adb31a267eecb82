"""The requests that wait in a worker: for their ETA, for a rate limit or for a free process."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from celery.utils.collections import LimitedSet
from celery.utils.functional import maybe_list
from celery.worker import state as worker_state
from celery.worker.control import Panel

from failwell.adapters.brokers.broadcasts import CLOSED

#: In seconds.
_TICK = 0.25
#: The requests whose ETA has yet to come.
scheduled: WeakSet[Any] = WeakSet()
#: Some pools have their timer in another thread.
_lock = threading.RLock()
#: The request that took each rate limit's latest token.
_last_taker: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()
#: When each id was revoked. Celery's own times are overwritten whenever a worker joins.
_revoked_at = LimitedSet(worker_state.REVOKES_MAX, worker_state.REVOKE_EXPIRES)


class ConsumerOverrides:
    """Mixed into a worker's ``Consumer``."""

    app: Any
    hub: Any
    qos: Any
    timer: Any
    task_buckets: Mapping[str, Any]
    _failwell_tick: Any = None

    def _schedule_bucket_request(self, bucket: Any) -> None:
        """An older kombu's loop sleeps for up to 10 s, whatever another thread has given it."""
        if self.hub and not hasattr(self.hub, "_waker") and self._failwell_tick is None:
            self._failwell_tick = self.timer.call_repeatedly(_TICK, bool)
        super()._schedule_bucket_request(bucket)  # type: ignore[misc]

    def failwell_stop_ticking(self) -> None:
        if self._failwell_tick:
            self._failwell_tick.cancel()
        self._failwell_tick = None

    def apply_eta_task(self, request: Any) -> None:
        if _falls_due(request):
            super().apply_eta_task(request)  # type: ignore[misc]

    def _limit_post_eta(self, request: Any, *args: Any) -> None:
        if _falls_due(request):
            super()._limit_post_eta(request, *args)  # type: ignore[misc]

    def _limit_move_to_pool(self, request: Any) -> None:
        if bucket := self.task_buckets.get(request.task.name):
            _last_taker[bucket] = taker = ref(request)
            request.failwell_refund = partial(self._failwell_refund, bucket, taker)
        super()._limit_move_to_pool(request)  # type: ignore[misc]

    def _failwell_refund(self, bucket: Any, taker: ref[Any]) -> None:
        """Not once a later request has had a token, since two would then start together."""

        def refund() -> None:
            if _last_taker.get(bucket) is taker:
                del _last_taker[bucket]
                bucket._tokens = bucket.capacity
                self._schedule_bucket_request(bucket)

        self._failwell_soon(refund)

    def failwell_skip_limit(self, request: Any) -> None:
        """From any thread, for one that waits for a token and will be refused anyway."""
        move_to_pool = super()._limit_move_to_pool  # type: ignore[misc]

        def skip() -> None:
            try:
                self.task_buckets[request.task.name].contents.remove((request, 1))
            except (AttributeError, ValueError):
                return  # It has had its token, or the limit has changed.
            move_to_pool(request)

        self._failwell_soon(skip)

    def _failwell_soon(self, work: Callable[[], None]) -> None:
        self.hub.call_soon(work) if self.hub else self.timer.call_after(0, work)


def _falls_due(request: Any) -> bool:
    with _lock:
        scheduled.discard(request)
        return not request._already_revoked


def end_early(consumer: Any, ends: Callable[[Any], bool]) -> None:
    """``ends`` is offered each request that waits for its ETA, and says if it has ended it."""
    with _lock:
        for request in list(scheduled):
            if request.app is consumer.app and not request._already_revoked and ends(request):
                scheduled.discard(request)
                consumer.qos.decrement_eventually()  # Celery made room for it until its ETA.


def after_connecting(consumer: Any) -> None:
    """Celery drops the timers of a lost connection's requests, but not in every version."""
    consumer.failwell_stop_ticking()
    entries = (one.entry for one in list(consumer.timer.queue))
    timed = {id(entry.args[0]) for entry in entries if entry.args and not entry.canceled}
    with _lock:
        for request in list(scheduled):
            if request.app is consumer.app and id(request) not in timed:
                scheduled.discard(request)


def tags_in_hand() -> set[object]:
    """The delivery tags of the requests that may still run in this process."""
    requests = (*scheduled, *worker_state.reserved_requests, *worker_state.active_requests)
    return {request.message.delivery_tag for request in requests}


@cache
def watch_revokes() -> None:
    """After a revoke, calls the consumer's ``failwell_revoked`` with the ids, if it has one."""

    def watched(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def obey(state: Any, *args: Any, **options: Any) -> Any:
            ids = set(map(str, maybe_list(options.get("task_id")) or ()))
            _revoked_at.update(ids)
            answer = command(state, *args, **options)
            if tell := getattr(state.consumer, "failwell_revoked", None):
                tell(ids)
            return answer

        return obey

    for name in ("revoke", "terminate", "revoke_by_stamped_headers"):
        Panel.data[name] = watched(Panel.data[name])


@cache
def watch_pings() -> None:
    """Passes what ``tell_closed`` has sent to the consumer's ``failwell_closed``, if it has one."""
    ping = Panel.data["ping"]

    @wraps(ping)
    def obey(state: Any, **options: Any) -> Any:
        marks = options.pop(CLOSED, ())
        if note := getattr(state.consumer, "failwell_closed", None):
            note(marks)
        return ping(state, **options)

    Panel.data["ping"] = obey


def revokes_last() -> int:
    """In milliseconds: for how long Celery means a worker to remember a revoke."""
    return int(max(worker_state.REVOKE_EXPIRES, 1) * 1000)


def recall_revokes(left: Mapping[str, int]) -> None:
    """Each with its true age, by which a resume tells an old revoke from a new one."""
    for task_id in sorted(left, key=left.__getitem__):
        at = time.monotonic() - (revokes_last() - left[task_id]) / 1000
        if task_id not in worker_state.revoked:
            worker_state.revoked.add(task_id, at)
        if task_id not in _revoked_at or at > revoked_at(task_id):
            _revoked_at.add(task_id, at)


def revoked_at(task_id: str) -> float:
    """When this worker's revoke of an id was last given, on the monotonic clock."""
    known = _revoked_at if task_id in _revoked_at else worker_state.revoked
    return float(known._data[task_id][0])


def release_in_a_loop(worker: Any) -> None:
    """Celery passes a discarded request's turn to the next by recursion, which overflows."""
    if (release := getattr(worker, "_quick_release", None)) is None:
        return
    owed = 0

    def pass_on() -> None:
        nonlocal owed
        owed += 1
        if owed == 1:
            try:
                while owed:
                    release()
                    owed -= 1
            finally:
                owed = 0

    worker._quick_release = pass_on
