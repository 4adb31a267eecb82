"""Remembers which loop items are done, so that a later attempt passes over them."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from failwell.core import records
from failwell.core.payloads import ItemKey
from failwell.core.ticket import digest, fresh
from failwell.engine.step.attempt import Attempt
from failwell.errors import JournalUnavailable
from failwell.store.guard import Journal
from failwell.store.interface import Change, Store

T = TypeVar("T")

#: In seconds: how long a finished item may go unrecorded.
INTERVAL = 0.05
#: In seconds: between two tries while the journal has yet to hear of the run.
_UNKNOWN_RUN = 2.0
#: In leases: how long a redo waits for the journal.
_REDO_WAITS = 4


class Checkpoints:
    """One for each attempt, shared by its loops."""

    def __init__(self, attempt: Attempt, journal: Journal) -> None:
        self._journal, self._run = journal, attempt.delivery.ticket.run
        self._payloads, self._keep_for_close = attempt.context.payloads, attempt.keep
        step = digest(attempt.id, attempt.delivery.request.get("replaced_task_nesting") or 0)
        self._prefix = f"{records.CHECKPOINT}{step}:"
        self._earlier: dict[str, Counter[ItemKey]] = defaultdict(Counter)
        self._pending: deque[tuple[str, ItemKey]] = deque()
        self._flushed, self._next_try = time.monotonic(), 0.0
        self._closed = threading.Event()
        self._lock = threading.Lock()
        #: A write that gets no answer may yet land, so a chunk keeps its name until it is saved.
        self._unsaved: dict[str, bytes] = {}
        # A message that a resume sends again may have been cut off, and does not say so.
        if attempt.is_repeat or (attempt.delivery.ticket.resumed and attempt.delivery.acks_late):
            self._load(attempt)
        # For the items that were done just before a slow one.
        threading.Thread(target=self._keep_flushing, name="failwell_each", daemon=True).start()

    def _load(self, attempt: Attempt) -> None:
        record = self._read(attempt, lambda store: store.load(self._run))
        names = [name for name in record.blobs if name.startswith(self._prefix)] if record else []
        for start in range(0, len(names), 50):
            chunks = self._read(attempt, partial(_blobs, self._run, names[start : start + 50]))
            for chunk in (chunks or {}).values():
                with suppress(ValueError, AttributeError, TypeError):
                    for loop, keys in self._payloads.decode_checkpoints(chunk).items():
                        self._earlier[loop].update(keys)

    def _read(self, attempt: Attempt, call: Callable[[Store], T]) -> T | None:
        """If the journal is down, every item runs, as it would with no checkpoints.

        Not so in a redo, which was asked for the failed items alone, and holds nothing up.
        """
        if not attempt.record.redo:
            return self._journal.ask(call, reads=True)
        until = time.monotonic() + _REDO_WAITS * attempt.context.settings.lease
        while not (found := self._journal.ask(lambda store: [call(store)], probe=True, reads=True)):
            if time.monotonic() > until:
                raise JournalUnavailable(
                    "The journal is away, so nothing says which items are done, and none was run. "
                    "Resume again when it is back."
                )
            time.sleep(10 * INTERVAL)
        return found[0]

    def done_before(self, loop: str) -> Counter[ItemKey]:
        """How often each key was done. A key that comes twice must be done twice."""
        return self._earlier.pop(loop, None) or Counter()

    def add(self, loop: str, key: ItemKey) -> None:
        self._pending.append((loop, key))
        # The thread may not get its turn while the task keeps the GIL or the hub.
        if time.monotonic() - self._flushed > 1.5 * INTERVAL:
            self.flush()

    def _keep_flushing(self) -> None:
        while not self._closed.wait(INTERVAL):
            self.flush()

    def flush(self) -> None:
        with self._lock:
            self._flushed = time.monotonic()
            away = self._journal.down or self._journal.slow or self._flushed < self._next_try
            if not (self._pending or self._unsaved) or (away and not self._closed.is_set()):
                return
            self._cut_chunk()
            change = Change(blobs={**self._unsaved})
            answer = self._journal.ask(lambda store: [store.update(self._run, change)])
            if answer and answer[0]:
                self._unsaved.clear()
            elif answer:  # It began in an outage, and its claim is still spooled.
                self._next_try = time.monotonic() + _UNKNOWN_RUN
            while self._unsaved and self._closed.is_set():
                self._keep_for_close(*self._unsaved.popitem())  # Which is spooled, if need be.

    def _cut_chunk(self) -> None:
        taken = [self._pending.popleft() for _ in range(len(self._pending))]
        try:
            chunk: dict[str, list[ItemKey]] = defaultdict(list)
            for loop, key in taken:
                chunk[loop].append(key)
            if chunk:
                self._unsaved[self._prefix + fresh(6)] = self._payloads.encode_checkpoints(chunk)
        except BaseException:  # A time limit strikes anywhere.
            self._pending.extend(taken)
            raise

    def close(self) -> None:
        self._closed.set()
        self.flush()


def _blobs(run: str, names: list[str], store: Store) -> dict[str, bytes]:
    return store.blobs(run, names)
