"""The chores that every worker shares: no beat and no extra process is needed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from failwell.actions import endings, expiry, folding, prune, reap, resume, sweep
from failwell.actions.site import Site, logger
from failwell.actions.vigil import Vigil
from failwell.errors import JournalUnavailable
from failwell.journal.store import Stranded
from failwell.model import records
from failwell.model.records import Record, boot_of

BATCH = 100
#: In seconds.
PRUNE_EVERY = 2.0


def _still_holds(record: Record, stranded: Stranded) -> bool:
    token = record.tokens.get(stranded.token)
    return bool(token and token.holder == stranded.holder and token.status in records.BUSY)


class Upkeep:
    def __init__(self, site: Site, vigil: Vigil | None = None) -> None:
        """With no ``vigil``, a worker is dead as soon as its lease has run out."""
        self.site, self._vigil = site, vigil
        self._pruned = 0.0
        self._complaints: dict[str, float] = {}
        self._first_seen: dict[Stranded, float] = {}
        #: Held tokens that a sweep found with no live holder. The store's index may lack them.
        self._unindexed: set[Stranded] = set()

    def run(self, trusted: Callable[[], bool], stopping: Callable[[], bool] = bool) -> None:
        """One round. ``trusted`` says that this worker has reached the journal for a whole lease.

        Before that, a silent worker may only have been cut off too.
        """
        site, store = self.site, self.site.store
        assert site.journal is not None
        # What is left in the spool may be the close of a dead worker's step.
        if site.journal.replay(stopping):
            self._reap(trusted, stopping)
        quiet = []
        for head in () if stopping() else store.due(BATCH, site.lease // 3):
            if stopping():
                return
            with self._contained(head.id):
                folding.fold(site, store, head)
                if record := sweep.sweep(site, store, head, trusted()):
                    quiet.append(record)
        self._note_unindexed(quiet)
        self._expire(quiet)
        if time.monotonic() - self._pruned >= PRUNE_EVERY:
            self._pruned = time.monotonic()
            with self._contained("this worker's steps"):
                reap.release_finished(site, store)
            with self._contained("the pruning"):
                prune.prune(site, store)

    def _note_unindexed(self, quiet: list[Record]) -> None:
        busy = self._unindexed | {
            Stranded(record.head.id, name, token.holder)
            for record in quiet
            for name, token in record.tokens.items()
            if token.status in records.BUSY
        }
        live = self.site.store.workers() if busy else {}
        self._unindexed = {one for one in busy if boot_of(one.holder) not in live}

    def _expire(self, quiet: list[Record]) -> None:
        site = self.site
        due = [(record, name) for record in quiet for name in expiry.overdue(site, record)]
        if not due:
            return
        with self._contained("the expired steps"):
            taken = expiry.at_workers(site, [record.row(name)["id"] for record, name in due])
            for record, name in due:
                if record.row(name)["id"] not in taken:
                    with self._contained(record.head.id):
                        expiry.end_overdue(site, site.store, record, name)

    def _reap(self, trusted: Callable[[], bool], stopping: Callable[[], bool]) -> None:
        site, store = self.site, self.site.store
        overdue = set(store.stranded(10 * BATCH)) if trusted() else set()
        # The question itself may have waited out an outage.
        suspects = overdue | self._unindexed if trusted() else set()
        silent = {boot_of(one.holder) for one in suspects}
        dead = self._vigil.dead_among(silent) if self._vigil else silent
        if not trusted():
            return
        # Nobody else would reap the unanswered ones, since their holder is alive.
        found = suspects | site.unanswered
        self._first_seen = {one: at for one, at in self._first_seen.items() if one in found}
        by_run: dict[str, list[Stranded]] = defaultdict(list)
        for stranded in found:
            by_run[stranded.run].append(stranded)
        for run, tokens in by_run.items():
            record = None
            for one in tokens:
                if stopping():
                    return
                with self._contained(run):
                    record = record or store.load(run)
                    if record and self._is_due(record, one, one in overdue, dead):
                        self._reap_one(record, one)
                    site.unanswered.discard(one)
                    if not (record and _still_holds(record, one)):
                        self._unindexed.discard(one)

    def _is_due(self, record: Record, stranded: Stranded, overdue: bool, dead: set[str]) -> bool:
        if stranded in self.site.unanswered:
            return True
        if not _still_holds(record, stranded):
            return False
        row = record.row(stranded.token)
        machinery = row.get("resumer") or row.get("publisher")
        # Taking these over early ends nothing, and their holders have no heartbeat.
        if not (overdue and (machinery or row.get("unsettled"))):
            if boot_of(stranded.holder) not in dead:
                return False
        if machinery or self.site.task(row.get("task", "")):
            return True
        # A worker that has the task goes first, since it also has its errbacks and hooks.
        first_seen = self._first_seen.setdefault(stranded, time.monotonic())
        return time.monotonic() - first_seen >= self.site.settings.lease / 3

    def _reap_one(self, record: Record, stranded: Stranded) -> None:
        if not record.row(stranded.token).get("resumer"):
            reap.reap(self.site, self.site.store, record, stranded)
        else:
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
