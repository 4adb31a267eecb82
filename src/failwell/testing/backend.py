"""Results in memory. Asking for one runs the work that it waits for."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import KeyValueStoreBackend
from celery.exceptions import TimeoutError as ResultTimeout

from failwell.adapters import offline
from failwell.adapters.results import results_in
from failwell.adapters.results.base import leaf_ids, stand_in_id


class MemoryBackend(KeyValueStoreBackend):
    implements_incr = True

    def __init__(self, app: Celery, work: Callable[[Callable[[], bool]], None]) -> None:
        """``work`` runs the queue; it is given a test of whether the result has come."""
        super().__init__(app)
        self._work = work
        self.client = self  # Celery 5.3 deletes a chord's count through it.
        self._values: dict[bytes, Any] = {}
        self._counts: Counter[bytes] = Counter()
        self._groups: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._added = set[str]()
        self._joins_reports = offline.would_join_reports(app)

    def get(self, key: bytes) -> Any:
        return self._values.get(key)

    def mget(self, keys: list[bytes]) -> list[Any]:
        return [self.get(key) for key in keys]

    def set(self, key: bytes, value: Any) -> None:
        self._values[key] = value
        self._groups.pop(key.decode(), None)

    def delete(self, key: bytes) -> None:
        self._values.pop(key, None)
        self._counts.pop(key, None)
        self._groups.pop(key.decode(), None)

    def incr(self, key: bytes) -> int:
        self._counts[key] += 1
        return self._counts[key]

    def restore_group(self, group_id: str, cache: bool = True) -> Any:
        """Each member of a chord asks for its group, which is slow to decode if it is wide."""
        key = self.get_key_for_group(group_id).decode()
        if not cache or key not in self._groups:
            self._groups[key] = super().restore_group(group_id, cache=False)
        return self._groups[key]

    def save_group(self, group_id: str, result: Any) -> Any:
        self._sizes[group_id] = len(list(leaf_ids(result)))
        return super().save_group(group_id, result)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        if not self._joins_reports:
            super().add_to_chord(group_id, result)  # raises, as the app's own backend would
        header = self.restore_group(group_id)
        # Redis gives it the place of the member that added it.
        ids, adder = [member.id for member in header.results], self.app.current_task.request.id
        at = ids.index(adder) + 1 if adder in ids else len(ids)
        while at < len(ids) and ids[at] in self._added:
            at += 1
        header.results.insert(at, result)
        self._added.add(result.id)
        self.save_group(group_id, header)

    def on_chord_part_return(
        self, request: Context, state: str, result: Any, **options: Any
    ) -> Any:
        # Redis joins the values that members report, so there a member may ignore its result.
        if self._joins_reports and not self._is_ready(request.id):
            stand_in = stand_in_id(request.id)
            self.store_result(stand_in, result, state, request=Context(id=stand_in))
        if request.group in self._sizes:
            # Celery would count a group in the header as one, though each of its members reports.
            request = copy.copy(request)
            request.chord = {**request.chord, "chord_size": self._sizes[request.group]}
        return super().on_chord_part_return(request, state, result, **options)

    def _is_ready(self, task_id: str) -> bool:
        return results_in(self).read(task_id).ready

    def wait_for(self, task_id: str, *_: Any, on_interval: Any = None, **__: Any) -> Any:
        self._work(lambda: self._is_ready(task_id))
        meta = self.get_task_meta(task_id)
        if meta["status"] in states.READY_STATES:
            return meta
        if on_interval:
            on_interval()
        raise ResultTimeout(
            f"Task {task_id} is {meta['status']} and the test worker has nothing left to run, so "
            "get() would wait for ever. Check that the task was sent inside the Worker's block, "
            "that it stores a result, and that it did not raise Ignore."
        )
