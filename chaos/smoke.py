"""A short run whose outcome does not depend on timing.

Each fault strikes a step that waits at a gate, while nothing else is in flight.
"""

import os
import time
from contextlib import contextmanager, suppress
from signal import SIGCONT, SIGKILL, SIGSTOP

from chaos.driver import Driver
from chaos.faults import PAUSE
from chaos.flows import Flow, Step
from support import wait_for

KINDS = ("mid-pause", "long-pause", "kill-child", "cut", "kill-worker")
#: In seconds: how long something that must happen may take on a busy machine.
PATIENCE = 90


def targets(first):
    """One workflow for each fault to strike."""
    tree = ["chain", Step("a", "waits"), Step("b")]
    return [Flow(number, tree) for number in range(first, first + len(KINDS))]


class Smoke(Driver):
    @property
    def patience(self):
        never_ends = self.options.plain or self.options.without == "rescuer"
        return 3 * self.options.lease if never_ends else PATIENCE

    def inflict(self):
        others = self.flows[: -len(KINDS)]
        self.accepted += filter(self._publish, others)
        self._wait(self.accepted)
        for kind, flow in zip(KINDS, self.flows[len(others) :], strict=True):
            self.say(f"Striking with {kind}")
            self.accepted += filter(self._publish, [flow])
            start = self._await(flow, "start", "a", PATIENCE)
            [worker] = [one for one in self.cluster.workers if one.name == start["worker"]]
            getattr(self, "_" + kind.replace("-", "_"))(flow, worker, start["pid"])
            self.diary.open(flow.number)
            self._wait([flow])

    def _await(self, flow, event, step, timeout):
        def written():
            found = (entry for entry in self.diary.read() if entry.get("flow") == flow.number)
            return next((e for e in found if (e["event"], e.get("step")) == (event, step)), None)

        return wait_for(written, timeout, f"the {event} of workflow {flow.number}")

    @contextmanager
    def _paused(self, kind, worker):
        with self.diary.fault(kind, worker=worker.name):
            worker.signal(SIGSTOP, group=True)
            yield
            worker.signal(SIGCONT, group=True)

    def _mid_pause(self, flow, worker, pid):
        with self._paused("mid-pause", worker):
            time.sleep(PAUSE["mid-pause"] * self.options.lease)

    def _long_pause(self, flow, worker, pid):
        # Until it is given up, however long that takes. The checker judges it if it never is.
        with self._paused("long-pause", worker), suppress(AssertionError):
            self._await(flow, "on_end", None, 8 * self.options.lease + self.patience)
        self.diary.open(flow.number)
        self._await(flow, "end", "a", PATIENCE)

    def _kill_child(self, flow, worker, pid):
        with self.diary.fault("kill-child", worker=worker.name, pid=pid):
            os.kill(pid, SIGKILL)

    def _cut(self, flow, worker, pid):
        with self.diary.fault("cut"):
            self.cluster.proxy.cut()
            self.diary.open(flow.number)
            if not self.options.shared:  # Its results would be away too.
                self._await(flow, "end", "b", PATIENCE)
            self.cluster.proxy.heal()

    def _kill_worker(self, flow, worker, pid):
        with self.diary.fault("kill-worker", worker=worker.name):
            worker.kill()
        self.cluster.replace_worker(self.cluster.workers.index(worker))
