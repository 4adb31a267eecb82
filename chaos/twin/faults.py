"""The faults, each shaped so that plain Celery survives it.

Each first sends workflows of its own to a worker, and strikes once they wait at their gates.
"""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from signal import SIGCONT, SIGSTOP, SIGTERM

from chaos.flows import Flow
from chaos.twin.cluster import PROCESSES, WORKERS, queue_of
from chaos.twin.flows import Order, Step
from support import wait_for

#: In seconds: how long something that must happen may take on a busy machine.
PATIENCE = 90


@dataclass(frozen=True)
class Lengths:
    """In seconds. The default lease is 15."""

    calm: float
    freeze: float
    #: How long steps stay at their gates after a clock has stepped.
    clock: float
    slow: float
    absent: float
    shutdown: float


FULL = Lengths(calm=1.5, freeze=40, clock=4, slow=8, absent=20, shutdown=18)
SHORT = Lengths(calm=0, freeze=28, clock=1.5, slow=2, absent=1, shutdown=0)


@dataclass
class Targets:
    """The workflows that wait for a fault. One gate opens during it, and the other after it."""

    slot: int
    flows: list[int]
    during: str
    after: str


class Faults:
    def __init__(self, cluster, traffic, say):
        self.cluster, self.traffic, self.say = cluster, traffic, say
        self.diary, self.options, self.app = cluster.diary, cluster.options, cluster.client()
        self.lengths = SHORT if self.options.smoke else FULL
        self.random = random.Random(f"twin/{self.options.seed}/faults")
        self._numbers = itertools.count(self.options.workflows)
        self._frozen = None

    @property
    def kinds(self):
        roles, stores = list(self.cluster.hosts), list(self.cluster.hosts)[1:]
        each = ("restart", "pause", "clock-forward", "clock-back")
        kinds = [f"{what}-{role}" for what in each for role in roles]
        kinds += [f"slow-{role}" for role in stores] + ["roll-back", "deploy", "freeze"]
        return kinds + ["crash-journal", "silence-journal"] * ("journal" in roles)

    def run(self, broken):
        """Every kind once, and then shorter ones until the last workflow is out."""
        for turn in itertools.count():
            for fault in self._round():
                if broken() or (turn and self.traffic.all_sent):
                    return
                fault()
            self.lengths = replace(SHORT, calm=self.lengths.calm)

    def _round(self):
        roles = list(self.cluster.hosts)
        faults = [partial(how, role) for role in roles[1:] for how in (self.pause, self.slow)]
        faults += [self.crash_journal, self.silence_journal] * ("journal" in roles)
        faults += [partial(self.restart, role) for role in reversed(roles)]
        faults += [self.roll_back, self.deploy, self.freeze]
        if not self.options.smoke:
            self.random.shuffle(faults)
        # A deploy undoes the roll-back before it.
        first, second = sorted(map(faults.index, (self.roll_back, self.deploy)))
        faults[first], faults[second] = self.roll_back, self.deploy
        return faults

    def pause(self, role):
        # Shorter than Celery's timeouts, of which the least is the 3 s for a chord's join.
        seconds = self.random.uniform(1, 1.2 if self.options.smoke else 2.5)
        self._hold_up(f"pause-{role}", role, seconds)

    def silence_journal(self):
        self._hold_up("silence-journal", "journal", self.lengths.absent)

    def _hold_up(self, kind, role, seconds):
        with self._striking(kind) as targets, self.cluster.hosts[role].paused():
            self.diary.open(targets.during)
            time.sleep(seconds)

    def slow(self, role):
        """The server runs for an instant twice a second."""
        with self._striking(f"slow-{role}") as targets:
            for _ in range(round(2 * self.lengths.slow)):
                with self.cluster.hosts[role].paused():
                    self.diary.open(targets.during)
                    time.sleep(0.5)
                time.sleep(0.003)

    def step_clock(self, role):
        seconds = self.random.choice((30, 300, 3600))
        if (role, self.options.setup) == ("broker", "rabbitmq"):
            # At 30 minutes it takes a prefetched message for overdue, which ends any Celery worker.
            seconds = min(seconds, 1500)
        for way, step in (("forward", seconds), ("back", -seconds)):
            with self._striking(f"clock-{way}-{role}", seconds=step) as targets:
                self.cluster.hosts[role].step_clock(step)
                self.diary.open(targets.during)
                time.sleep(self.lengths.clock)

    def restart(self, role):
        with self._ready_for_restart(role):
            self._restart(role, self.lengths.absent if role == "journal" else 1)

    def _ready_for_restart(self, role):
        """Plain Celery survives the broker's or the results' only if no call falls into it."""
        return nullcontext() if role == "journal" else self.traffic.lull()

    def _restart(self, role, seconds):
        host = self.cluster.hosts[role]
        with self._striking(f"restart-{role}") as targets:
            host.server.stop()
            if role == "journal":
                self.diary.open(targets.during)
            time.sleep(seconds)
            host.start()
        if role == "broker":
            self._ask_workers("ping", lambda answers: True)

    def crash_journal(self):
        """Redis comes back from a snapshot that was taken during steps that have since ended."""
        host = self.cluster.hosts["journal"]
        with self._striking("crash-journal") as targets:
            host.snapshot()
            self._release(targets)
            host.server.kill()
            host.start()

    def freeze(self):
        """Meanwhile the journal's server restarts, which drops that worker's connections."""
        *_, journal = self.cluster.hosts
        stopped = threading.Event()

        def hold(targets):
            worker = self.cluster.workers[targets.slot]
            with self._recorded("freeze", targets):
                worker.signal(SIGSTOP, group=True)
                stopped.set()
                time.sleep(self.lengths.freeze)
                worker.signal(SIGCONT, group=True)

        with ThreadPoolExecutor(1) as pool:
            with self._ready_for_restart(journal):
                self._frozen = self._pick()
                frozen = pool.submit(hold, self._aim("freeze", self._frozen))
                stopped.wait(PATIENCE)
                self._restart(journal, 0)
            for role in reversed(self.cluster.hosts):
                self.step_clock(role)
            self.pause("broker")
            frozen.result()
        self._frozen = None

    def roll_back(self):
        """A warm deploy of a worker without failwell."""
        slot = self._pick()
        self._replace_worker("roll-back", slot, slot, self.lengths.shutdown)

    def deploy(self):
        self._replace_worker("deploy", self.cluster.rolled_back, None, 0)

    def _replace_worker(self, kind, slot, rolled_back, seconds):
        old, targets = self.cluster.workers[slot], self._aim(kind, slot)
        # With every process taken, the worker holds only messages that it has not started.
        self._await_acknowledgements()
        with self._recorded(kind, targets):
            old.signal(SIGTERM)
            wait_for(lambda: "Warm shutdown" in old.log(), PATIENCE, f"{old.name} to shut down")
            self.cluster.rolled_back = rolled_back
            self.cluster.start_worker(slot)
            time.sleep(seconds)
        wait_for(lambda: not old.alive(), PATIENCE, f"{old.name} to exit")

    def _pick(self):
        taken = (self._frozen, self.cluster.rolled_back)
        return self.random.choice([slot for slot in range(WORKERS) if slot not in taken])

    @contextmanager
    def _striking(self, kind, **about):
        targets = self._aim(kind, self._pick())
        if kind == "restart-broker":
            self._await_acknowledgements()
        with self._recorded(kind, targets, **about):
            yield targets

    @contextmanager
    def _recorded(self, kind, targets, **about):
        self.say(
            f"{kind}, with {len(self.traffic.flying)} of {len(self.traffic.flights):,} in flight"
        )
        about |= {"worker": self.cluster.workers[targets.slot].name, "targets": targets.flows}
        try:
            with self.diary.fault(kind, in_flight=len(self.traffic.flying), **about):
                yield
        finally:
            self.diary.open(targets.during)
            self.diary.open(targets.after)
        self._release(targets)
        time.sleep(self.lengths.calm)

    def _aim(self, kind, slot):
        for worker in self.cluster.workers.values():
            if not worker.alive():
                raise AssertionError(f"{worker.name} exited by itself")
        name = next(self._numbers)
        targets = Targets(slot, [], f"{name}-during", f"{name}-after")
        other = next(one for one in range(WORKERS) if one not in (slot, self._frozen))
        for tree in _trees(kind, targets, queue_of(other), self.options.setup != "redis"):
            flow = Flow(next(self._numbers), tree)
            targets.flows.append(flow.number)
            self.traffic.add(Order(flow))
            # Whatever does not wait at a gate must be out of the way.
            for step in flow.firsts:
                self._await("start" if flow.steps[step].gate else "done", flow.number, step)
        return targets

    def _release(self, targets):
        self.diary.open(targets.during)
        self.diary.open(targets.after)
        for number in targets.flows:
            self._await("done", number, "a")

    def _await(self, event, number, step):
        wanted = {"event": event, "flow": number, "step": step}.items()
        entries = self.diary.read()
        # Back to where the workflow begins, which is near the end.
        back = range(len(entries) - 1, -1, -1)
        seen = next(i for i in back if entries[i].get("flow") == number and "shape" in entries[i])

        def written():
            nonlocal seen
            new = self.diary.read()[seen:]
            seen += len(new)
            return any(wanted <= entry.items() for entry in new)

        wait_for(written, PATIENCE, f"the {event} of {step} in workflow {number}")

    def _await_acknowledgements(self):
        """Otherwise the broker would deliver the steps at the gates again."""

        def acknowledged(answers):
            steps = (step for steps in answers.values() for step in steps)
            return all(step["acknowledged"] for step in steps if "gate" in step["kwargs"])

        self._ask_workers("active", acknowledged)
        # A worker sends an acknowledgement on the next turn of its loop.
        self._ask_workers("ping", lambda answers: True)

    def _ask_workers(self, question, satisfied):
        names = [worker.name for worker in self.cluster.workers.values()]

        def answered():
            with self.app.connection_for_write() as connection:
                inspect = self.app.control.inspect(names, timeout=1, connection=connection)
                answers = getattr(inspect, question)() or {}
            return len(answers) == len(names) and satisfied(answers)

        wait_for(answered, PATIENCE, f"every worker to answer {question}")


def _trees(kind, targets, elsewhere, chords_poll):
    """A fault's own workflows. In each, step ``a`` waits on the chosen worker."""
    waits = partial(Step, "a", queue=queue_of(targets.slot), gate=targets.after)
    chord = ["chord", Step("b", queue=elsewhere), Step("c", queue=elsewhere), Step("d")]
    trees = [
        ["chain", waits(gate=targets.during), Step("b")],
        ["chain", ["replace", waits(trait="replaces"), chord], Step("e")],
    ]
    if kind == "restart-broker" and chords_poll:  # A poll that cannot be sent fails its chord.
        trees += [["chain", waits(), chord]]
    else:
        trees += [["chord", waits(), Step("b", queue=elsewhere), Step("c")]]
    if kind in ("roll-back", "deploy"):
        return trees + [waits(trait="plain")] * (PROCESSES - len(trees))
    # The broker's restart would rightly repeat a step that it has yet to see acknowledged.
    return [*trees, ["chain", waits(acks_late=kind != "restart-broker"), Step("b")]]
