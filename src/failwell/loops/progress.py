"""Tells the journal how far a running step's loops have come. A quick loop writes nothing."""

import threading
import time

from failwell.core import records
from failwell.engine.step.attempt import Attempt
from failwell.store.guard import Journal
from failwell.store.interface import Change

#: In seconds.
INTERVAL = 0.5


class Progress:
    """One for each attempt, shared by its loops."""

    def __init__(self, attempt: Attempt, journal: Journal) -> None:
        self._journal, self._ticket, self._tally = journal, attempt.delivery.ticket, attempt.tally
        self._told: dict[str, int] = {}
        self._looked = time.monotonic()
        self._closed = threading.Event()
        # An item that hangs is when people look.
        threading.Thread(target=self._keep_telling, name="failwell_progress", daemon=True).start()

    def tick(self) -> None:
        """The thread may not get its turn while the task keeps the GIL or the hub."""
        if time.monotonic() - self._looked > 2 * INTERVAL:
            self._tell()

    def _keep_telling(self) -> None:
        while not self._closed.wait(INTERVAL):
            self._tell()

    def _tell(self) -> None:
        self._looked = time.monotonic()
        journal, ticket, counts = self._journal, self._ticket, self._tally.so_far()
        if counts != self._told and not (journal.down or journal.slow):
            # Apart from the attempt's record, which a write that comes late must not replace.
            value = records.dump({"turn": ticket.attempt_number, "counts": counts})
            change = Change(fields={records.PROGRESS + ticket.step_key: value})
            if journal.ask(lambda store: store.update(ticket.run, change)):
                self._told = counts

    def close(self) -> None:
        self._closed.set()
