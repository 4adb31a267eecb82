"""Bulk actions that outlast their request. They live in this process, and are safe to repeat."""

import secrets
import threading
from collections import Counter

from failwell.context import AppContext
from failwell.operate import bulk
from failwell.operate.browse import Cause
from failwell.operate.bulk import Action, Receipt

_KEPT = 50
_REFUSALS_KEPT = 20


class BulkJob:
    def __init__(self, context: AppContext, action: Action, cause: Cause, runs: list[str]) -> None:
        self.id = secrets.token_hex(8)
        self.action, self.cause, self.total = action, cause, len(runs)
        self.results = Counter(done=0, skipped=0, refused=0)
        self.refusals: list[Receipt] = []
        #: The outage that ended it early.
        self.error = ""
        self.stop, self.finished = threading.Event(), threading.Event()
        threading.Thread(target=self._work, args=(context, runs), daemon=True).start()

    @property
    def handled(self) -> int:
        return self.results.total()

    def _work(self, context: AppContext, runs: list[str]) -> None:
        try:
            for receipt in bulk.carry_out(context, self.action, runs, self.stop):
                self.results[receipt.result] += 1
                if receipt.result == "refused" and len(self.refusals) < _REFUSALS_KEPT:
                    self.refusals.append(receipt)
        except Exception as error:
            self.error = str(error) or type(error).__name__
        finally:
            self.finished.set()


class BulkJobs:
    def __init__(self) -> None:
        self._jobs: dict[str, BulkJob] = {}
        self._lock = threading.Lock()

    def get(self, id: str) -> BulkJob | None:
        return self._jobs.get(id)

    def running(self) -> list[BulkJob]:
        return [job for job in list(self._jobs.values()) if not job.finished.is_set()]

    def start(self, context: AppContext, action: Action, cause: Cause) -> BulkJob:
        """A second click joins the job that the first one started."""
        with self._lock:
            for job in self.running():
                if (job.cause.id, job.action.verb) == (cause.id, action.verb):
                    if not job.stop.is_set():
                        return job
            for old in [job for job in self._jobs.values() if job.finished.is_set()][:-_KEPT]:
                del self._jobs[old.id]
            job = BulkJob(context, action, cause, bulk.runs_of(context, cause.id, action.verb))
            self._jobs[job.id] = job
            return job

    def stop_all(self) -> None:
        for job in self.running():
            job.stop.set()
            job.finished.wait(5)
