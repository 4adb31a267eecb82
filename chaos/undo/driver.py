"""Starts the flows, kills workers, and plays the operator: first blind, then with the ledger."""

import itertools
import json
import random
import re
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import failwell
from chaos.clients import as_client
from chaos.cluster import ROOT
from chaos.diary import Diary
from chaos.undo import checker, flows
from chaos.undo.tasks import build, signature
from failwell import FailwellError
from support import Postgres, RabbitMQ, Redis, Worker

WORKERS, PROCESSES = 2, 3
#: How many runs are under way at once; and the seconds in which one of them must move on.
WINDOW, PATIENCE = 30, 120
_OVER = ("succeeded", "rolled_back")
_QUESTION = re.compile(r"its step \S+\[(\S+)\] .*may have done its work")


class Trial(ExitStack):
    def __init__(self, folder, setup, seed, kill_every):
        super().__init__()
        self.folder, self.setup, self.seed, self.kill_every = folder, setup, seed, kill_every
        self.diary, self.workers, self._boots = Diary(folder), {}, itertools.count()
        self.tally, self.problems = Counter(), []

    def play(self, count):
        self._start()
        drawn = [flows.draw(self.seed, number) for number in range(count)]
        calm = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            killing = pool.submit(self._kill_until, calm)
            try:
                self._see_through(drawn, self._act_blind)
            finally:
                self.diary.mend()
                calm.set()
            killing.result()
        self._check(drawn, "before a person")
        self._see_through(drawn, self._act_with_ledger)
        self._check(drawn, "in the end")
        events = Counter(one.get("kind") or one["event"] for one in self.diary.read())
        self.tally.update({name: n for name, n in events.items() if not name.startswith("to ")})

    # The servers

    def _start(self):
        if self.setup == "redis":
            broker = results = self.enter_context(Redis()).url
        else:
            broker = self.enter_context(RabbitMQ()).url
            results = f"db+{self.enter_context(Postgres()).url}"
        self.settings = {
            "broker_url": broker,
            "result_backend": results,
            "broker_connection_retry_on_startup": True,
            "result_chord_retry_interval": 0.2,
            "worker_lost_wait": 0.2,
            "failwell_lease": 3,
            "failwell_stalled_after": 10,
            "failwell_keep_succeeded": 1_000_000,
        }
        self.app, self.rival = (as_client(build(self.diary, self.settings)) for _ in range(2))
        self.callback(self.app.close)
        self.callback(self.rival.close)
        self.app.backend.get_state("none")  # Makes Celery's tables.
        self.callback(lambda: [self._retire(slot) for slot in list(self.workers)])
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self._boot, range(WORKERS)))

    def _boot(self, slot):
        name = f"worker{slot}.{next(self._boots)}@undo"
        about = {"folder": str(self.folder), "worker": name, "settings": self.settings}
        env = {"CHAOS": json.dumps(about), "TMPDIR": str(self.folder)}
        self.workers[slot] = Worker(
            "chaos.undo.app", env, "prefork", PROCESSES, (), ROOT, name=name
        )

    def _retire(self, slot):
        (worker := self.workers.pop(slot)).kill()
        (self.folder / f"{worker.name}.log").write_text(worker.log())

    def _kill_until(self, calm):
        dice = random.Random(self.seed)
        while not calm.wait(dice.uniform(0.5, 1.5) * self.kill_every):
            self._retire(slot := dice.randrange(WORKERS))
            self.diary.write("fault", kind="worker killed")
            self._boot(slot)

    # The operator

    def _see_through(self, drawn, act):
        """Until each run is over, or ``act`` has nothing more to do about it."""
        waiting, under_way, moved = list(reversed(drawn)), [], time.monotonic()
        while waiting or under_way:
            while waiting and len(under_way) < WINDOW:
                under_way.append(flow := waiting.pop())
                flow.run = flow.run or self._send(flow)
            for flow in list(under_way):
                run = failwell.report(flow.run, app=self.app)
                if run.state == "running":
                    self._while_running(flow, run)
                elif run.state in _OVER or not act(flow, run):
                    under_way.remove(flow)
                    moved = time.monotonic()
            if time.monotonic() - moved > PATIENCE:
                self.problems += [f"flow {one.number} ({one.run}) hangs" for one in under_way]
                under_way, moved = [], time.monotonic()
            time.sleep(0.1)

    def _send(self, flow):
        ended = self.app.signature("ended", kwargs={"flow": flow.number})
        workflow = failwell.on_end(signature(self.app, flow.number, flow.shape), ended)
        by_itself = flow.policy in ("automatic", "cancel", "kill", "deadline")
        deadline = 1 + flow.number % 5 if flow.policy == "deadline" else None
        result = failwell.start(workflow, roll_back=by_itself, deadline=deadline)
        return failwell.report(result, app=self.app).id

    def _while_running(self, flow, run):
        if run.stalled:
            self.tally["stalls resumed"] += 1
            with suppress(FailwellError):
                failwell.resume(run.id, rerun_lost=True, app=self.app)
        elif flow.policy in ("cancel", "kill") and not run.history:
            if run.counts.get("succeeded", 0) > flow.number % 3:
                failwell.cancel(run.id, terminate=flow.policy == "kill", app=self.app)

    def _act_blind(self, flow, run):
        """Does what takes no answer. True if the run goes on."""

        def tried(action, app):
            with suppress(FailwellError):
                action(run.id, app=app)
                return True
            return False

        if _is_undoing(run):
            return tried(failwell.resume, self.app)
        if flow.policy == "both at once":
            with ThreadPoolExecutor(2) as pool:
                acts = pool.map(
                    tried, (failwell.resume, failwell.roll_back), (self.app, self.rival)
                )
                return any(list(acts))
        if flow.policy == "resume" and tried(failwell.resume, self.app):
            return True
        return flow.policy in ("resume", "roll back") and tried(failwell.roll_back, self.app)

    def _act_with_ledger(self, flow, run):
        event = "unbook" if _is_undoing(run) else "book"
        own = (one for one in self.diary.read() if one.get("flow") == flow.number)
        receipts = {one["id"]: one["receipt"] for one in own if one["event"] == event}
        done, not_done = {}, []
        while True:
            try:
                if _is_undoing(run):
                    done = {one.id: None for one in run.steps if one.halts and one.id in receipts}
                    failwell.resume(run.id, rerun_lost=True, done=done, app=self.app)
                else:
                    failwell.roll_back(run.id, done=done, not_done=not_done, app=self.app)
                return True
            except FailwellError as refusal:
                if not (asked := _QUESTION.search(str(refusal))) or asked[1] in (*done, *not_done):
                    self.problems.append(f"flow {flow.number}: {refusal}")
                    return False
                self.tally["questions answered"] += 1
                if asked[1] in receipts:
                    done[asked[1]] = receipts[asked[1]]
                else:
                    not_done.append(asked[1])

    # The verdict

    def _check(self, drawn, when):
        runs = {flow.number: failwell.report(flow.run, app=self.app) for flow in drawn}
        ledgers = defaultdict(list)
        for entry in self.diary.read():
            ledgers[entry.get("flow")].append(entry)
        for flow in drawn:
            run = runs[flow.number]
            self.tally[f"{when}: {run.state if run.state in _OVER else 'to decide'}"] += 1
            found = [*checker.problems(flow, ledgers[flow.number], run.state)]
            if run.state not in _OVER and (when == "in the end" or not _asks(flow, run)):
                found.append(f"it is {run.state}, and asks nothing")
            self.problems += [f"flow {flow.number}, {when}: {one}\n{run}" for one in found]


def _is_undoing(run):
    return any(entry.action == "roll_back" for entry in run.history)


def _asks(flow, run):
    """Whether the report shows what a person must decide."""
    if flow.policy in ("resume", "roll back", "both at once") or _is_undoing(run):
        steps = [one for step in run.steps for one in (step, *step.attempts)]
        return any(one.state == "lost" for one in steps)
    return any(map(_QUESTION.search, run.notes))
