"""What is done to the workers and the servers. Each fault ends by itself, and is written down."""

import random
import time
from contextlib import contextmanager, suppress
from signal import SIGCONT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM

import psutil

from chaos.options import DOUBT
from support import Postgres

#: In leases: how long a shutdown may take before the worker is killed.
SHUTDOWN = 2
#: In leases. A frozen worker is given up after 8, not counting outages and the lease after each.
PAUSE = {"short-pause": (0.1, 0.5), "mid-pause": (2, DOUBT - 2), "long-pause": (14, 14)}
#: In leases: from less than one call waits for the journal, to more than a lease.
OUTAGE = (0.03, 1.5)


class Lane:
    """One fault after another. Every kind comes once, in a seeded order, before any repeats."""

    kinds: tuple[str, ...]
    #: The calm before each fault, in leases.
    calm: tuple[float, float]

    def __init__(self, cluster):
        self.cluster, self.lease = cluster, cluster.options.lease
        self.random = random.Random(f"{cluster.options.seed}/{type(self).__name__}")
        self.did_every_kind = False

    def run(self):
        while self._inflict_each(self.random.sample(self.kinds, len(self.kinds))):
            self.did_every_kind = True

    def _inflict_each(self, kinds):
        for kind in kinds:
            if self.cluster.calm.wait(self.lease * self.random.uniform(*self.calm)):
                return False
            self.inflict(kind)
        return True

    def inflict(self, kind):
        raise NotImplementedError


class WorkerFaults(Lane):
    kinds = ("kill-worker", "kill-child", "short-pause", "warm-stop", "cold-stop")
    calm = (1, 2)

    def inflict(self, kind):
        # Drawn first, so that what the workers happen to be doing never shifts the seeded order.
        count = len(self.cluster.workers)
        slot, child, aimed = (self.random.randrange(n) for n in (count, 1000, 2))
        seconds = self.lease * self.random.uniform(*PAUSE.get(kind, (0, 0)))
        while not self.cluster.hold(slot).acquire(timeout=0.05):  # Another lane has it.
            slot = (slot + 1) % count
        try:
            worker, busy = self.cluster.workers[slot], None
            if aimed or kind in ("mid-pause", "long-pause"):
                busy = self._slow_process(worker)
            if kind == "kill-child":
                self._kill_child(worker, busy, child)
            elif kind in PAUSE:
                with paused(self.cluster, worker, kind) as about:
                    ended_early = self.cluster.calm.wait(seconds)
                    if ended_early and time.time() < about["since"] + (DOUBT - 2) * self.lease:
                        about["kind"] = "mid-pause"
            else:
                self._end(worker, kind)
                self.cluster.replace_worker(slot)
        finally:
            self.cluster.hold(slot).release()

    def _slow_process(self, worker):
        """Waits a little for a worker to start a slow step, and gives the id of its process."""
        diary, deadline = self.cluster.diary, time.monotonic() + self.lease
        seen = len(diary.read())
        while time.monotonic() < deadline:
            time.sleep(0.03)
            new = diary.read()[seen:]
            seen += len(new)
            for entry in new:
                if entry.get("bait") and entry["worker"] == worker.name:
                    return entry["pid"]
        return None

    def _kill_child(self, worker, busy, choice):
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(worker.pid).children()
            if children := [one for one in children if one.pid == busy] or children:
                child = children[choice % len(children)]
                with self.cluster.diary.fault("kill-child", worker=worker.name, pid=child.pid):
                    child.send_signal(SIGKILL)

    def _end(self, worker, kind):
        with self.cluster.diary.fault(kind, worker=worker.name) as about:
            if kind == "kill-worker":
                worker.kill()
                return
            worker.stop(SHUTDOWN * self.lease, SIGTERM if kind == "warm-stop" else SIGQUIT)
            if worker.returncode == -SIGKILL:
                about["kind"] = "hung-stop"


class MidPauses(WorkerFaults):
    """Pauses have lanes of their own, or they would leave little time for the other faults."""

    kinds = ("mid-pause",)
    calm = (2, 6)


class LongPauses(WorkerFaults):
    kinds = ("long-pause",)
    calm = (0.5, 2)


class ServerFaults(Lane):
    kinds = ("restart-broker", "restart-store", "freeze-broker", "freeze-store", "cut-store")
    # The rescuer waits out a lease after an outage, so a shorter calm would leave it untried.
    calm = (1, 2.5)

    def inflict(self, kind):
        least, most = OUTAGE
        seconds = self.lease * (least + (most - least) * self.random.random() ** 2)
        crash, (how, which) = self.random.random() < 0.5, kind.split("-")
        server = getattr(self.cluster, which)
        with self.cluster.diary.fault(kind):
            if how == "restart":
                server.kill() if crash else server.stop()
                time.sleep(seconds)
                server.start()
            elif how == "freeze":
                with frozen(server):
                    time.sleep(seconds)
            else:
                _drop_connections(server)


LANES = (WorkerFaults, MidPauses, LongPauses, ServerFaults)


@contextmanager
def paused(cluster, worker, kind):
    with cluster.diary.fault(kind, worker=worker.name) as about:
        worker.signal(SIGSTOP, group=True)
        try:
            yield about
        finally:
            worker.signal(SIGCONT, group=True)


@contextmanager
def frozen(server):
    """What clients send meanwhile is carried out afterwards, when they may have given up."""
    (main := psutil.Process(server.pid)).suspend()
    children = main.children(recursive=True)
    try:
        _signal(children, SIGSTOP)
        yield
    finally:
        _signal([*children, main], SIGCONT)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _drop_connections(server):
    if isinstance(server, Postgres):
        import psycopg

        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        with psycopg.connect(server.url.replace("+psycopg", "")) as db:
            db.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
    else:
        import redis

        with redis.Redis.from_url(server.url) as client, client.pipeline() as both:
            both.client_kill_filter(_type="pubsub").client_kill_filter(_type="normal").execute()
