"""What is done to the workers and the servers. Each fault ends by itself, and is written down."""

import random
import time
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM

import psutil

from chaos.cluster import WORKERS

#: In seconds: how long a shutdown may take before the worker is killed.
SHUTDOWN = 20
#: In leases. A silent worker is given up after one and a half, or after eight if it is connected.
PAUSE = {"short-pause": 0.3, "mid-pause": 2, "long-pause": 10}


class Lane:
    """One fault after another. Every kind comes once, in a seeded order, before any repeats."""

    kinds: tuple[str, ...]
    #: The calm before each fault, in leases.
    calm: tuple[float, float]

    def __init__(self, cluster):
        self.cluster, self.lease = cluster, cluster.options.lease
        self.random = random.Random(f"{cluster.options.seed}/{type(self).__name__}")
        self.did_every_kind = False

    def run(self, stopping):
        while self._inflict_each(self.random.sample(self.kinds, len(self.kinds)), stopping):
            self.did_every_kind = True

    def _inflict_each(self, kinds, stopping):
        for kind in kinds:
            if stopping.wait(self.lease * self.random.uniform(*self.calm)):
                return False
            self.inflict(kind)
        return True

    def inflict(self, kind):
        raise NotImplementedError


class WorkerFaults(Lane):
    kinds = ("kill-worker", "kill-child", "short-pause", "mid-pause", "warm-stop", "cold-stop")
    calm = (0.2, 0.6)

    def inflict(self, kind):
        # Drawn first, so that what the workers happen to be doing never shifts the seeded order.
        slot, child, aimed = (self.random.randrange(n) for n in (WORKERS, 1000, 2))
        if self.cluster.hold(slot).locked():  # The other lane has it, perhaps for long.
            slot = (slot + 1) % WORKERS
        with self.cluster.hold(slot):
            worker, busy = self.cluster.workers[slot], None
            if aimed or kind in ("mid-pause", "long-pause"):
                busy = self._slow_process(worker)
            if kind == "kill-child":
                self._kill_child(worker, busy, child)
            elif kind in PAUSE:
                self._pause(worker, kind)
            else:
                self._end(worker, kind)
                self.cluster.replace_worker(slot)

    def _slow_process(self, worker):
        """Waits a little for a worker to start a slow step, and gives the id of its process."""
        diary, deadline = self.cluster.diary, time.monotonic() + 4
        seen = len(diary.read())
        while time.monotonic() < deadline:
            time.sleep(0.01)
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

    def _pause(self, worker, kind):
        with self.cluster.diary.fault(kind, worker=worker.name):
            worker.signal(SIGSTOP, group=True)
            time.sleep(self.lease * PAUSE[kind])
            worker.signal(SIGCONT, group=True)

    def _end(self, worker, kind):
        with self.cluster.diary.fault(kind, worker=worker.name) as about:
            if kind == "kill-worker":
                worker.kill()
                return
            worker.stop(SHUTDOWN, SIGTERM if kind == "warm-stop" else SIGQUIT)
            if worker.returncode == -SIGKILL:
                about["kind"] = "hung-stop"


class LongPauses(WorkerFaults):
    """A lane of their own, or they would leave little time for the other faults on workers."""

    kinds = ("long-pause",)
    calm = (2, 6)


class ServerFaults(Lane):
    kinds = ("restart-broker", "restart-journal", "cut", "freeze", "drop-replies")
    # The rescuer waits out a lease after an outage, so a shorter calm would leave it untried.
    calm = (1.5, 3.5)

    def inflict(self, kind):
        cluster, seconds = self.cluster, self.lease * self.random.uniform(0.1, 1.2)
        crash = self.random.random() < 0.5
        with self.cluster.diary.fault(kind):
            if kind.startswith("restart"):
                server = cluster.broker if kind == "restart-broker" else cluster.store
                server.kill() if crash else server.stop()
                time.sleep(seconds / 3)
                server.start()
            else:
                getattr(cluster.proxy, kind.replace("-", "_"))()
                time.sleep(seconds)
                cluster.proxy.heal()
