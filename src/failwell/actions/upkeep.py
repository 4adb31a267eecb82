"""The chores that every worker shares: no beat and no extra process is needed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from failwell.actions import endings, prune, reap, resume, sweep
from failwell.actions.site import Site, logger
from failwell.errors import JournalUnavailable
from failwell.journal.store import Stranded
from failwell.model import records
from failwell.model.records import Record

BATCH = 100
#: In seconds.
PRUNE_EVERY = 2.0


class Upkeep:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._pruned = 0.0
        self._complaints: dict[str, float] = {}
        self._first_seen: dict[Stranded, float] = {}

    def run(self, trusted: Callable[[], bool], stopping: Callable[[], bool] = bool) -> None:
        """One round. ``trusted`` says that this worker has reached the journal for a whole lease.

        Before that, a silent worker may only have been cut off too.
        """
        site, store = self.site, self.site.store
        assert site.journal is not None
        site.journal.replay()
        self._reap(trusted, stopping)
        for head in () if stopping() else store.due(BATCH, site.lease // 3):
            if stopping():
                return
            with self._contained(head.id):
                sweep.sweep(site, store, head, trusted())
        if time.monotonic() - self._pruned >= PRUNE_EVERY:
            self._pruned = time.monotonic()
            with self._contained("the pruning"):
                prune.prune(site, store)

    def _reap(self, trusted: Callable[[], bool], stopping: Callable[[], bool]) -> None:
        store = self.site.store
        by_run: dict[str, list[Stranded]] = defaultdict(list)
        found = store.stranded(10 * BATCH) if trusted() else []
        if not trusted():
            return  # The question itself may have waited out an outage.
        # Nobody else would reap these, since their holder is alive.
        found += self.site.unanswered
        self._first_seen = {one: self._first_seen.get(one, time.monotonic()) for one in found}
        for stranded in found:
            by_run[stranded.run].append(stranded)
        for run, tokens in by_run.items():
            record = None
            for stranded in tokens:
                if stopping():
                    return
                with self._contained(run):
                    if (record := record or store.load(run)) and not self._leave(record, stranded):
                        self._reap_one(record, stranded)
                    self.site.unanswered.discard(stranded)

    def _leave(self, record: Record, stranded: Stranded) -> bool:
        """A worker that has the task goes first, since it also has its errbacks and hooks."""
        if stranded in self.site.unanswered:
            return False
        if stranded.token not in record.tokens:
            return True
        row = record.row(stranded.token)
        if row.get("resumer") or row.get("publisher") or self.site.task(row.get("task", "")):
            return False
        return time.monotonic() - self._first_seen[stranded] < self.site.settings.lease / 3

    def _reap_one(self, record: Record, stranded: Stranded) -> None:
        if not record.row(stranded.token).get("resumer"):
            reap.reap(self.site, self.site.store, record, stranded)
        elif record.tokens[stranded.token].status in records.BUSY:
            if record.tokens[stranded.token].holder == stranded.holder:
                resume.complete(self.site, self.site.store, record)

    @contextmanager
    def _contained(self, what: str) -> Iterator[None]:
        """One bad record must not stop the rest, nor fill the log."""
        try:
            yield
        except JournalUnavailable:
            raise
        except Exception as error:
            if time.monotonic() - self._complaints.get(what, -3600) >= 3600:
                if not endings.is_outage(error):
                    self._complaints[what] = time.monotonic()
                    logger.exception("Could not look after %s in the journal", what)
