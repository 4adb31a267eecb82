"""Remembers which loop items are done, so that a later attempt passes over them."""

import threading
import time
from collections import Counter, defaultdict, deque
from functools import partial

from failwell.core import records
from failwell.core.payloads import ItemKey
from failwell.core.ticket import digest, fresh
from failwell.engine.step.attempt import Attempt
from failwell.store.guard import Journal
from failwell.store.interface import Change, Store

#: In seconds: how long a finished item may go unrecorded.
INTERVAL = 0.05
#: In seconds: between two tries while the journal has yet to hear of the run.
_UNKNOWN_RUN = 2.0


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
        if attempt.is_repeat:
            self._load()
        # For the items that were done just before a slow one.
        threading.Thread(target=self._keep_flushing, name="failwell_each", daemon=True).start()

    def _load(self) -> None:
        """If the journal is down, every item runs, as it would with no checkpoints."""
        record = self._journal.ask(lambda store: store.load(self._run), reads=True)
        names = [name for name in record.blobs if name.startswith(self._prefix)] if record else []
        for start in range(0, len(names), 50):
            batch = names[start : start + 50]
            chunks = self._journal.ask(partial(_read, self._run, batch), reads=True) or {}
            for chunk in chunks.values():
                try:
                    for loop, keys in self._payloads.decode_checkpoints(chunk).items():
                        self._earlier[loop].update(keys)
                except (ValueError, AttributeError, TypeError):
                    continue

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
            if not self._pending or (away and not self._closed.is_set()):
                return
            taken = [self._pending.popleft() for _ in range(len(self._pending))]
            saved = False
            try:
                chunk: dict[str, list[ItemKey]] = defaultdict(list)
                for loop, key in taken:
                    chunk[loop].append(key)
                blob = self._payloads.encode_checkpoints(chunk)
                change = Change(blobs={(name := self._prefix + fresh(6)): blob})
                answer = self._journal.ask(lambda store: [store.update(self._run, change)])
                saved = bool(answer and answer[0])
                if answer and not saved:  # It began in an outage, and its claim is still spooled.
                    self._next_try = time.monotonic() + _UNKNOWN_RUN
                if not saved and self._closed.is_set():
                    self._keep_for_close(name, blob)  # Which is spooled, if need be.
                    saved = True
            finally:
                if not saved:
                    self._pending.extend(taken)

    def close(self) -> None:
        self._closed.set()
        self.flush()


def _read(run: str, names: list[str], store: Store) -> dict[str, bytes]:
    return store.blobs(run, names)
