"""A run from start to end: publish under faults, wait, look, mend, resume, wait, look again."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from celery import states

import failwell
from chaos.faults import LongPauses, ServerFaults, WorkerFaults
from chaos.history import OUTAGES
from chaos.tasks import canvas_of
from failwell.context import AppContext
from failwell.settings import LEASES_OF_DOUBT

#: Workflows a second, at most.
RATE = 40
#: Publishing waits while this many workflows have not started, so that faults hit all of them.
BACKLOG = 100
#: In seconds: the shortest time over which workflows are spread, in which every fault fits.
SHORTEST = 100
#: In seconds. Plain Celery redelivers steps that exit for ever, which can choke its workers.
LONGEST_PUBLISHING = 1200
#: In seconds: the most that one wait may take, however busy the workers still are.
LONGEST_WAIT = 600

#: A step that runs more often than this is in a loop of redeliveries, which is no progress.
LOOPING = 6

_PROGRESS = ("start", "end", "errback", "on_end")


class Driver:
    def __init__(self, cluster, flows, say):
        self.cluster, self.flows, self.say = cluster, flows, say
        self.options, self.diary = cluster.options, cluster.diary
        self.app = cluster.client()
        self.accepted = []
        self._read, self._started, self._ended = 0, set(), set()
        self._progress, self._times = time.monotonic(), Counter()

    def run(self):
        self.say(f"Publishing {len(self.flows):,} workflows under faults")
        self.inflict()
        looks = {flow.number: self._look(flow) for flow in self.accepted}
        self.diary.mend()
        unfinished = [flow for flow in self.accepted if _needs_resume(looks[flow.number])]
        self.say(f"Mending the causes, and resuming {len(unfinished):,}")
        self._ended.clear()
        resumed = [flow for flow in unfinished if self._resume(flow)]
        self._wait(resumed)
        for flow in resumed:
            self._look(flow, edition=int(self.options.plain))

    def inflict(self):
        """Publishes the workflows, strikes, and waits for what comes of it."""
        self._under_faults(self._publish_all)
        self.say(f"Waiting for the {len(self.accepted):,} accepted ones to end")
        # A message that a dead worker held comes back only after the visibility timeout.
        self._wait(self.accepted, at_least=self.options.visibility_timeout + 2)
        self._outwait_publisher()

    @property
    def patience(self):
        """In seconds: the silence after which nothing more can be expected to happen."""
        return self.options.visibility_timeout + 3 * self.options.lease

    def _under_faults(self, work):
        stopping = threading.Event()
        lanes = [lane(self.cluster) for lane in (WorkerFaults, LongPauses, ServerFaults)]
        with ThreadPoolExecutor(len(lanes) + 1) as pool:
            jobs = [pool.submit(lane.run, stopping) for lane in lanes]
            jobs.append(pool.submit(self._supervise, stopping))
            try:
                work()
                while not all(lane.did_every_kind for lane in lanes):
                    if any(job.done() for job in jobs):
                        break
                    time.sleep(0.1)
            finally:
                stopping.set()
        for job in jobs:
            job.result()

    def _supervise(self, stopping):
        while not stopping.wait(0.5):
            self.cluster.revive_workers()

    def _publish_all(self):
        interval, due = max(1 / RATE, SHORTEST / len(self.flows)), time.monotonic()
        deadline = due + LONGEST_PUBLISHING
        for flow in self.flows:
            if time.monotonic() > deadline:
                self.say(f"Out of time after {len(self.accepted):,} workflows")
                return
            # After a stall it catches up by a second at most.
            due = max(due + interval, time.monotonic() - 1)
            time.sleep(max(0, due - time.monotonic()))
            while self._follow() < self.options.lease:
                if len(self.accepted) - len(self._started) < BACKLOG:
                    break
                time.sleep(0.05)
            if self._publish(flow):
                self.accepted.append(flow)

    def _publish(self, flow, edition=0):
        since = time.time()
        try:
            canvas_of(self.app, flow, self.options.plain, edition).apply_async()
        except Exception as error:
            self.diary.write("refused", flow=flow.number, since=since, error=repr(error)[:200])
            return False
        self.diary.write("accepted", flow=flow.number, since=since)
        return True

    def _follow(self):
        """Catches up with the diary, and says for how many seconds no task has done anything."""
        new = self.diary.read()[self._read :]
        self._read += len(new)
        for entry in new:
            if entry["event"] not in _PROGRESS:
                continue
            (self._ended if entry["event"] == "on_end" else self._started).add(entry["flow"])
            what = entry["flow"], entry["event"], entry.get("step")
            self._times[what] += 1
            if self._times[what] <= LOOPING:
                self._progress = time.monotonic()
        return time.monotonic() - self._progress

    def _wait(self, flows, at_least=0):
        """Until every handler has run, or until nothing more can be expected to happen."""
        numbers, patience = {flow.number for flow in flows}, self.patience
        self._progress = started = time.monotonic()
        while time.monotonic() - started < LONGEST_WAIT:
            self.cluster.revive_workers()
            quiet, waited = self._follow(), time.monotonic() - started
            if quiet > patience or (numbers <= self._ended and quiet > 1 and waited > at_least):
                return
            time.sleep(0.2)

    def _outwait_publisher(self):
        """A group whose publisher lost the journal half-way stays open until that is given up."""
        entries = self.diary.read()
        outages = [entry for entry in entries if entry.get("kind") in OUTAGES]
        for entry in () if self.options.plain else list(entries):
            if entry["event"] != "accepted" or len(self.flows[entry["flow"]].firsts) < 2:
                continue
            for outage in outages:
                if entry["since"] <= outage["until"] and outage["since"] <= entry["at"]:
                    deadline = outage["until"] + (LEASES_OF_DOUBT + 3) * self.options.lease
                    while entry["flow"] not in self._ended and time.time() < deadline:
                        time.sleep(0.2)
                        self._follow()

    def _look(self, flow, edition=0):
        """Writes down what a client is told. The checker takes it as a claim, not as the truth."""
        backend = self.app.backend
        metas = [backend.get_task_meta(flow.task_id(name, edition), False) for name in flow.finals]
        look = {"answers": [meta["status"] for meta in metas], "state": None, "lost": []}
        if all(meta["status"] == states.SUCCESS for meta in metas):
            values = [meta["result"] for meta in metas]
            look["value"] = values if flow.is_group else values[0]
        if run := self._report(flow):
            lost = [step for step in run.steps if step.state == "lost"]
            look["state"], look["report"] = run.state, _describe(run)
            look["lost"] = [{"id": step.id, "worker": step.worker} for step in lost]
        self.diary.write("look", flow=flow.number, **look)
        return look

    def _report(self, flow):
        for name in () if self.options.plain else flow.steps:
            try:
                return failwell.report(flow.task_id(name), app=self.app)
            except failwell.UnknownRun:
                continue
        return None

    def journal_of(self, flow):
        """The journal's own record, for whoever debugs a violation."""
        run = self._report(flow)
        return run and AppContext.of(self.app).store.load(run.id)

    def _resume(self, flow):
        """Plain Celery has no resume, so there the workflow is started again."""
        since = time.time()
        try:
            if self.options.plain:
                canvas_of(self.app, flow, True, edition=1).apply_async()
            else:
                failwell.resume(
                    self._report(flow) or flow.task_id("a"), rerun_lost=True, app=self.app
                )
        except (failwell.CannotResume, failwell.UnknownRun) as error:
            self.diary.write("not-resumed", flow=flow.number, error=repr(error))
            return False
        except Exception as error:
            # It may have got half-way, so what follows is judged as a resume.
            self.diary.write("not-resumed", flow=flow.number, error=repr(error))
        self.diary.write("resume", flow=flow.number, at=since)
        return True


def _needs_resume(look):
    return look["state"] in ("failed", "stopped") or "value" not in look


def _describe(run):
    lines = [f"run {run.id} {run.state}", *run.notes]
    for step in run.steps:
        error = str(step.error)[:160] if step.error else ""
        parts = [step.id, step.state, step.worker, error, *step.notes]
        lines.append(" ".join(filter(None, parts)))
    return lines
