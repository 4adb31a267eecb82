"""A short run whose outcome does not depend on timing.

Each fault strikes a step that waits at a gate, while nothing else is in flight.
"""

import os
import time
from contextlib import suppress
from signal import SIGKILL

from chaos.driver import Driver
from chaos.faults import PAUSE, frozen, paused
from chaos.flows import HANDLER, Flow, Step
from support import wait_for

KINDS = ("mid-pause", "long-pause", "kill-child", "freeze-store", "kill-worker")
#: In seconds: how long something that must happen may take on a busy machine.
PATIENCE = 90


def targets(first):
    """What a few random workflows may lack; and then one for each fault to strike."""
    trees = [["chain", Step("a", "dies", times=2), Step("b", copied=True)], Step("a", "hard-limit")]
    trees += [["chain", Step("a", "waits"), Step("b")]] * len(KINDS)
    return [Flow(number, tree) for number, tree in enumerate(trees, first)]


class Smoke(Driver):
    @property
    def patience(self):
        return PATIENCE

    def inflict(self):
        others = self.flows[: -len(KINDS)]
        for flow in others:
            self.publish(flow)
        self._settle()
        for kind, flow in zip(KINDS, self.flows[len(others) :], strict=True):
            self.say(f"Striking with {kind}")
            self.publish(flow)
            start = self._await(flow, "start", "a", PATIENCE)
            [worker] = [one for one in self.cluster.workers if one.name == start["worker"]]
            getattr(self, "_" + kind.replace("-", "_"))(flow, worker, start["pid"])
            self.diary.open(flow.number)
            if kind != KINDS[-1]:
                self._settle()
        if self.options.without == "rescuer":  # It would wait in vain.
            self.operator.patience = 3 * self.options.lease

    def _settle(self):
        since = time.monotonic()
        self.wait_until(lambda: not self.operator.cases or time.monotonic() > since + PATIENCE)

    def _await(self, flow, event, step, timeout):
        def written():
            found = (entry for entry in self.diary.read() if entry.get("flow") == flow.number)
            return next((e for e in found if (e["event"], e.get("step")) == (event, step)), None)

        return wait_for(written, timeout, f"the {event} of workflow {flow.number}")

    def _mid_pause(self, flow, worker, pid):
        with paused(self.cluster, worker, "mid-pause"):
            time.sleep(PAUSE["mid-pause"][0] * self.options.lease)

    def _long_pause(self, flow, worker, pid):
        # Until it is given up, however long that takes. The checker judges it if it never is.
        never = self.options.without == "rescuer"
        case = self.operator.cases[flow.number]
        edition, case.edition = case.edition, None  # No resume before the worker has gone on.
        with paused(self.cluster, worker, "long-pause"), suppress(AssertionError):
            self._await(flow, "start", HANDLER, self.options.lease if never else PATIENCE)
        self.diary.open(flow.number)
        self._await(flow, "done", "a", PATIENCE)
        if self.options.without == "fence":
            self._await(flow, "done", "b", PATIENCE)
        case.edition = edition

    def _kill_child(self, flow, worker, pid):
        with self.diary.fault("kill-child", worker=worker.name, pid=pid):
            os.kill(pid, SIGKILL)

    def _freeze_store(self, flow, worker, pid):
        with self.diary.fault("freeze-store"), frozen(self.cluster.store):
            self.diary.open(flow.number)
            self._await(flow, "end", "a", PATIENCE)
            time.sleep(self.options.lease / 2)

    def _kill_worker(self, flow, worker, pid):
        slot = self.cluster.workers.index(worker)
        with self.cluster.hold(slot):
            with self.diary.fault("kill-worker", worker=worker.name):
                worker.kill()
            self.cluster.replace_worker(slot)
