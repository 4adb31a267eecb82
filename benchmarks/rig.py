"""One side of a comparison: an app with servers and a worker that it shares with nobody."""

import gc
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.meters import TripCounter, cpu_seconds
from benchmarks.tasks import build
from failwell.context import AppContext
from failwell.store.interface import ALL, STATE
from support import Postgres, Redis, Worker

ROOT = Path(__file__).resolve().parents[1]
#: In seconds: how long work may make no progress.
PATIENCE = 120


class Cost(NamedTuple):
    """In seconds. ``cpu`` is the worker's processes plus the servers."""

    worker: float
    servers: float
    publisher: float
    wall: float

    @property
    def cpu(self):
        return self.worker + self.servers


class Side(ExitStack):
    """Redis is the broker. ``results`` says who keeps the results and the journal; with
    ``apart`` the journal has a second Redis, and no results are kept.

    ``keep`` lowers the journal's caps, so that a short run pays for pruning as a long one does.
    With ``counted``, every connection goes through a proxy that counts round trips.
    With ``watched``, the app has a router and a ``before_task_publish`` receiver.
    """

    def __init__(
        self, install, results="redis", keep=None, counted=False, settings=None, watched=False
    ):
        super().__init__()
        self.install, self.keep, self.worker = install, keep, None
        self._results, self._counted, self._expected = results, counted, 0
        self._settings, self._watched = settings or {}, watched

    def __enter__(self):
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise
        return self

    def _set_up(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        kinds = {"postgres": [Redis, Postgres], "apart": [Redis, Redis]}.get(self._results, [Redis])
        self.servers = [self.enter_context(kind()) for kind in kinds]
        self.counters = [self.enter_context(TripCounter(s)) for s in self.servers if self._counted]
        urls = [one.url for one in self.counters or self.servers]
        backend = f"db+{urls[1]}" if self._results == "postgres" else urls[0]
        self.settings = {"broker_url": urls[0], "result_backend": backend} | self._settings
        if self._results == "apart":
            self.settings |= {"failwell_backend": urls[1], "task_ignore_result": True}
        if self.install and self.keep is not None:
            caps = ("failwell_keep_succeeded", "failwell_keep_unsuccessful")
            self.settings |= dict.fromkeys(caps, self.keep)
        self.app = build(self.folder, self.settings, self.install, self._watched)
        self.callback(self._disconnect)
        # Makes Celery's tables, which its pool processes would race each other for.
        self.app.backend.get_state("none")

    def _disconnect(self):
        if consumer := getattr(self.app.backend, "result_consumer", None):
            # A result that is collected later must not call a server that has gone.
            consumer.cancel_for = lambda task_id: None
        if self.install:
            self.store.disconnect()
        self.app.close()

    def start_worker(self, *args, processes=2):
        about = {"folder": str(self.folder), "settings": self.settings, "install": self.install}
        about["watched"] = self._watched
        env = {"BENCH": json.dumps(about), "TMPDIR": str(self.folder)}
        args = ["--loglevel=WARNING", *args]
        worker = Worker("benchmarks.app", env, concurrency=processes, args=args, cwd=ROOT)
        self.worker = self.enter_context(worker)
        return self

    def task(self, name, *args):
        return self.app.signature(name, args)

    def set_mended(self, mended):
        flag = self.folder / "mended"
        flag.touch() if mended else flag.unlink(missing_ok=True)

    @property
    def store(self):
        return AppContext.of(self.app).store

    @property
    def trips(self):
        return sum(counter.trips for counter in self.counters)

    def runs(self, state=None):
        [[count]] = self.store.count([STATE + state if state else ALL])
        return count

    def wait_for_steps(self, steps, pause=0.005):
        """Waits until this many more steps have run, and fails if any more than that have."""
        self._expected += steps
        marks, seen, since = self.folder / "marks", 0, time.monotonic()
        while (done := marks.stat().st_size) < self._expected:
            if done > seen:
                seen, since = done, time.monotonic()
            elif time.monotonic() - since > PATIENCE:
                self._give_up(f"only {done} of {self._expected} steps ran")
            time.sleep(pause)
        if done > self._expected:
            self._give_up(f"{done} steps ran instead of {self._expected}")

    def settle(self):
        """Waits for the work that follows the last step: its result, the journal, the pruning."""
        deadline = time.monotonic() + PATIENCE
        while True:
            before = cpu_seconds(self.worker.pid)
            time.sleep(0.1)
            if cpu_seconds(self.worker.pid) - before < 0.005 and self._journal_at_rest():
                return
            if time.monotonic() > deadline:
                self._give_up("the worker or the journal never came to rest")
            time.sleep(0.1)

    def _journal_at_rest(self):
        if not self.install:
            return True
        [running], [total] = self.store.count([STATE + "running", ALL])
        return not running and (self.keep is None or total <= self.keep)

    def _give_up(self, why):
        raise RuntimeError(f"{why}. The end of the worker's log:\n{self.worker.log()[-3000:]}")

    def servers_cpu(self):
        return sum(cpu_seconds(server.pid) for server in self.servers)

    def _cpu(self):
        return cpu_seconds(self.worker.pid), self.servers_cpu()

    def measure(self, publish, steps):
        """The cost of all that ``publish`` sets off. The wall time ends with the last step."""
        gc.collect()  # Old results unsubscribe when they are collected.
        before, own, started = self._cpu(), time.process_time(), time.perf_counter()
        publish()
        publisher = time.process_time() - own
        self.wait_for_steps(steps)
        wall = time.perf_counter() - started
        self.settle()
        worker, servers = (after - start for after, start in zip(self._cpu(), before, strict=True))
        return Cost(worker, servers, publisher, wall)


def alternate(sides, rounds, measure):
    """Each side's measurements, taken in turns. Who goes first changes with every round."""
    taken = [[] for _ in sides]
    for number in range(rounds):
        turns = list(zip(sides, taken, strict=True))
        for side, own in reversed(turns) if number % 2 else turns:
            own.append(measure(side))
    return taken
