"""What the test worker has yet to do, on a clock that jumps over every wait."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any


class Endless(AssertionError):
    """The work keeps making more work, so the test worker has given up on it."""


@dataclass(order=True)
class Job:
    due: datetime
    number: int
    action: Callable[[], object] = field(compare=False)
    #: Names it in an error.
    label: str = field(compare=False)
    #: How many messages, each sent by the one before, led to it.
    depth: int = field(compare=False)
    #: The request that waits for its ETA, if that is what the job is.
    request: Any = field(default=None, compare=False)
    cancelled: bool = field(default=False, compare=False)

    def cancel(self) -> None:
        self.cancelled = True


class Agenda:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.jobs: list[Job] = []
        self._running: list[Job] = []
        self._numbers = itertools.count()
        self._now = datetime.now(timezone.utc)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def now(self) -> datetime:
        """It stands still while there is work, so that a slow machine changes no order."""
        if not self.jobs and not self._running:
            self._now = datetime.now(timezone.utc)
        return self._now

    def add(
        self,
        action: Callable[[], object],
        label: str,
        due: datetime | None = None,
        request: Any = None,
    ) -> Job:
        now = self.now()
        depth = (self._running[-1].depth if self._running else 0) + (request is None)
        job = Job(max(due or now, now), next(self._numbers), action, label, depth, request)
        heapq.heappush(self.jobs, job)
        return job

    def run_next(self, until: datetime | None = None) -> bool:
        """False if nothing is due by ``until``."""
        while self.jobs and self.jobs[0].cancelled:
            heapq.heappop(self.jobs)
        if not self.jobs or (until and self.jobs[0].due > until):
            return False
        job = heapq.heappop(self.jobs)
        if job.depth > self.limit:
            raise Endless(
                f"{job.label} comes after {self.limit} messages that each sent the next, so the "
                "work seems endless. Give the task a max_retries, run only part of the work with "
                "drain(seconds=...), or allow more with Worker(app, limit=...)."
            )
        self._now = max(self._now, job.due)
        self._running.append(job)
        try:
            job.action()
        finally:
            self._running.pop()
        return True

    def run(self, seconds: float | None = None) -> None:
        until = None if seconds is None else self.now() + timedelta(seconds=seconds)
        while self.run_next(until):
            pass
        self._now = max(self._now, until or self._now)
