"""A run from start to end: publish and resume under faults, and then until every run is over."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import failwell
from chaos.clients import as_client
from chaos.faults import LANES
from chaos.on_call import Case, Operator, key_of
from chaos.tasks import canvas_of

#: Workflows a second, at most. Two cores can take five runs at that rate.
RATE = 14
#: Publishing waits while it is so many workflows ahead of the workers, so that faults hit them all.
BACKLOG = 30
#: In leases: the shortest time over which workflows are spread, in which every fault fits.
SHORTEST = 16


class Driver:
    def __init__(self, cluster, flows, say):
        self.cluster, self.flows, self.say = cluster, flows, say
        self.options, self.diary = cluster.options, cluster.diary
        self.app, self.rival = cluster.client(), cluster.client()
        self.operator = Operator(cluster, self.patience)
        self._over = threading.Event()

    @property
    def patience(self):
        return self.options.patience

    def run(self):
        with ThreadPoolExecutor(3) as self._pool:
            self._jobs = [self._pool.submit(job) for job in (self._operate, self._supervise)]
            try:
                self.inflict()
                self.operator.calm_since = time.time()
                self.say(f"The faults are over. Waiting for {len(self.operator.cases):,} workflows")
                self.wait_until(lambda: not self.operator.cases)
            finally:
                self._over.set()
        self.operator.list_the_rest()
        self.diary.write("finished")

    def wait_until(self, condition):
        while not condition():
            for job in self._jobs:
                if job.done():
                    job.result()
            time.sleep(0.05)

    def _operate(self):
        as_client(self.operator.app)
        while not self._over.wait(0.1):
            self.operator.round()
            self.operator.see_to_handlers()

    def _supervise(self):
        while not self._over.wait(0.5):
            self.cluster.revive_workers()

    def inflict(self):
        self.say(f"Publishing {len(self.flows):,} workflows under faults")
        lanes, stopping = [lane(self.cluster) for lane in LANES], self.cluster.calm
        self.diary.open("storm")
        with ThreadPoolExecutor(len(lanes)) as pool:
            self._jobs += (jobs := [pool.submit(lane.run) for lane in lanes])
            try:
                self._publish_all()
                self.wait_until(lambda: all(lane.did_every_kind for lane in lanes))
            finally:
                stopping.set()
                self.diary.shut("storm")
        for job in jobs:
            job.result()

    def _publish_all(self):
        interval = max(1 / RATE, SHORTEST * self.options.lease / len(self.flows))
        due = time.monotonic()
        for flow in self.flows:
            if flow.number and not flow.number % 1000:
                self.say(f"{flow.number:,} are out, and {len(self.operator.cases):,} are not over")
            due += interval
            # After a hold-up it catches up at twice the rate.
            time.sleep(max(interval / 2, due - time.monotonic()))
            self._wait_for_room(flow.number)
            if not self.publish(flow):
                time.sleep(1)

    def _wait_for_room(self, number):
        """Not for ever, since all that it waits for may have been refused or lost."""
        until = time.monotonic() + self.options.lease / 3
        self.wait_until(
            lambda: number <= self.operator.reached + BACKLOG or time.monotonic() > until
        )

    def publish(self, flow):
        """A workflow with a key is sent twice at once, and then until it is accepted once more."""
        self.operator.cases[flow.number] = case = Case(
            flow, due=time.time() + self.operator.interval
        )
        keyed = flow.sent_by == "key"
        rival = keyed and self._pool.submit(self._send, self.rival, flow, 1)
        edition = self._send(self.app, flow, 0)
        if keyed:
            rival.result()
            for again in itertools.count(2):
                if (edition := self._send(self.app, flow, again)) is not None:
                    break
                time.sleep(1)
        if edition is None:
            del self.operator.cases[flow.number]
            return False
        if flow.kind == "cancel":
            case.due = time.time() + flow.number % 5 / 10
        case.edition = edition
        return True

    def _send(self, app, flow, edition):
        """Gives the edition whose result the caller got."""
        about = {"flow": flow.number, "edition": edition, "since": time.time()}
        try:
            workflow = canvas_of(as_client(app), flow, edition)
            if flow.sent_by == "delay":
                workflow.apply_async()
                holder = edition
            else:
                key = key_of(flow) if flow.sent_by == "key" else None
                by_itself = flow.kind == "roll-back-by-itself"
                result = failwell.start(workflow, key=key, roll_back=by_itself, app=app)
                holder = int((result.results[0] if flow.is_group else result).id.split("-")[-1])
        except Exception as error:
            self.diary.write("refused", **about, error=repr(error)[:200])
            return None
        self.diary.write("accepted", **about, holder=holder)
        return holder
