"""Every shape with every fault: how to cause each, and what must come of it."""

from dataclasses import dataclass, field

import pytest
from celery.exceptions import ChordError

import failwell
from lab import shapes
from lab.shapes import SHAPES
from lab.tasks import value_of


@dataclass(frozen=True)
class Fault:
    #: The type of the original exception, and the states of X in the report and in Celery.
    error: str
    step: str = "failed"
    celery: str = "FAILURE"
    #: What X does, and with which task and options.
    does: str | None = None
    task: str = "step"
    options: dict = field(default_factory=dict)
    #: How often X's body starts.
    starts: int = 1

    @property
    def run(self):
        return {"lost": "failed"}.get(self.step, self.step)


FAULTS = {
    "exception": Fault("Boom", does="exception"),
    "own_init": Fault("QuotaError", does="quota"),
    "retries_spent": Fault("Boom", does="retries", starts=3),
    "errback_raises": Fault("Boom", does="exception"),
    "exit": Fault("TaskExited", does="exit"),
    "reject": Fault("Reject", does="reject"),
    "unserialisable": Fault("EncodeError", does="unserialisable"),
    "wrong_arguments": Fault("TypeError", task="narrow", starts=0),
    "unregistered": Fault("NotRegistered", task="unknown", starts=0),
    "expired": Fault("TaskRevokedError", celery="REVOKED", starts=0),
    "revoked": Fault("TaskRevokedError", "cancelled", "REVOKED", starts=0),
    "stop": Fault("Stopped", "stopped", "REVOKED", does="stop"),
    "stop_on": Fault("Stopped", "stopped", "REVOKED", does="declared", task="eager_to_retry"),
    "ignore": Fault("Stopped", "stopped", "REVOKED", does="ignore"),
    "soft_limit": Fault("SoftTimeLimitExceeded", does="hang", options={"soft_time_limit": 3}),
    "hard_limit": Fault("TimeLimitExceeded", does="hang", options={"time_limit": 3}),
    "child_killed": Fault("WorkerLostError", "lost", does="kill_child"),
    "terminated": Fault("TaskRevokedError", "cancelled", "REVOKED", does="hang"),
    "worker_killed": Fault("WorkerLostError", "lost", does="hang"),
}


def queues_of(lab):
    """The default queue, and one of the same kind for the worker that is killed."""
    usual = lab.app.conf.task_default_queue
    return usual, "doomed" + ".fifo" * usual.endswith(".fifo")


class Cell:
    def __init__(self, lab, shape, fault):
        self.lab, self.shape_name, self.fault_name = lab, shape, fault
        self.shape, self.fault = SHAPES[shape], FAULTS.get(fault)
        self.case = lab.case(f"{shape}.{fault}.")
        self.ids = {name: self.case.id(id) for name, id in shapes.ids(self.shape).items()}
        self.result = None

    def step(self, name):
        fault = self.fault
        if name != "X" or fault is None:
            return self.case.step(name)
        signature = self.case.step(name, fault.does, fault.task).set(**fault.options)
        if self.fault_name == "worker_killed":
            return signature.set(queue=queues_of(self.lab)[1])
        if self.fault_name == "expired":
            past = "2020-01-01T00:00:00+00:00"
            on_rabbitmq = self.lab.settings["broker_url"].startswith(("amqp", "pyamqp"))
            # A native delay passes it on at its expiry.
            if on_rabbitmq and "countdown" not in signature.options:
                # As a header alone, or RabbitMQ would drop it before any worker saw it.
                return signature.set(headers={"expires": past})
            return signature.set(expires=past)
        return signature

    def submit(self):
        case = self.case
        workflow = shapes.build(case, self.shape, self.step)
        if self.fault_name == "errback_raises":
            workflow.on_error(case.errback(name="first", fault=True))
        workflow.on_error(case.errback())
        failwell.on_end(workflow, case.task("ended"))
        # The publisher's own check would refuse a first step with the wrong arguments.
        narrow = self.lab.app.tasks["lab.narrow"]
        narrow.typing = False
        self.result = workflow.apply_async()
        narrow.typing = True

    def check(self, app=None):
        """``app`` stands for a process that has only the ids."""
        case, fault, app = self.case, self.fault, app or self.lab.app
        run = self.lab.ended(self.ids[shapes.finals(self.shape)[0]])
        reached, _ = shapes.started(self.shape, {"X"})
        others = [name for name in reached if name != "X"]
        assert case.names("start") == sorted(others + ["X"] * fault.starts)

        expected = dict.fromkeys(shapes.names(self.shape), "skipped")
        expected |= dict.fromkeys(others, "succeeded") | {"X": fault.step}
        assert [(step.id, step.state) for step in run.steps] == [
            (self.ids[name], state) for name, state in expected.items()
        ], run
        assert (run.state, run.cause.id, run.gaps) == (fault.run, self.ids["X"], False)
        assert self.reported_as(run.cause.error.type), run.cause.error

        for name, state in expected.items():
            result = app.AsyncResult(self.ids[name])
            if state == "succeeded":
                assert result.state == "SUCCESS"
            elif (name, self.fault_name) == ("X", "ignore"):
                assert result.state == "PENDING"
            else:
                self.check_raises(result)
        self.check_errbacks()
        [ended] = case.wait("ended")
        assert (ended["summary"]["id"], ended["summary"]["state"]) == (run.id, fault.run)

    def reported_as(self, name):
        raised = {"stop": "Stop", "stop_on": "AccessRevoked", "ignore": "Ignore"}
        return name == raised.get(self.fault_name) or self.is_the_error(name)

    def is_the_error(self, name):
        # Celery 5.6 pickles the results that it stores in SQL.
        also = ("StatementError", "SQLAlchemyError") if self.fault_name == "unserialisable" else ()
        return name in (self.fault.error, *also)

    def check_raises(self, result):
        with pytest.raises(Exception) as caught:  # noqa: PT011
            result.get(timeout=1, interval=0.01)
        error, state = caught.value, self.fault.celery
        if isinstance(error, ChordError):
            assert shapes.in_header(self.shape, "X")
            assert self.fault.step != "stopped"
            error, state = error.__cause__, "FAILURE"
        assert self.is_the_error(type(error).__name__), repr(error)
        assert result.state == state
        if self.fault_name == "own_init":
            assert (error.account, error.limit) == ("acme", 10)

    def check_errbacks(self):
        chord = shapes.in_header(self.shape, "X")
        due = self.fault.step in ("failed", "lost") or (self.fault.step == "cancelled" and chord)
        calls = self.case.events("errback")
        first = ["first"] if self.fault_name == "errback_raises" else []
        assert [call["name"] for call in calls] == ([*first, "errback"] if due else [])
        for call in calls:
            assert (call["type"] == "ChordError") == chord
            assert self.is_the_error(call["cause"] if chord else call["type"])

    def resume(self):
        self.case.mend()
        options = {"rerun_lost": True, "rerun_expired": True}
        if self.fault.task in ("narrow", "unknown"):
            options["done"] = {self.ids["X"]: self.healthy.value_of("X")}
        self.resumed = self.lab.resume(self.result, **options)

    def value_of(self, name):
        [start] = [entry for entry in self.case.events("start") if entry["name"] == name]
        return value_of(name, start["inputs"])

    def check_resumed(self):
        run = self.lab.ended(self.result)
        assert run.state == "succeeded", run
        assert self.resumed.get(timeout=10) == self.healthy.result.get(timeout=10)
        for name in shapes.finals(self.shape):
            assert self.lab.app.AsyncResult(self.ids[name]).get(
                timeout=10
            ) == self.healthy.value_of(name)
        by_hand = self.fault.task in ("narrow", "unknown")
        ran = [name for name in shapes.names(self.shape) if name != "X" or not by_hand]
        assert self.case.names("done") == sorted(ran)
        states = [entry["summary"]["state"] for entry in self.case.wait("ended", 2)]
        assert states == [self.fault.run, "succeeded"]
        self.check_errbacks()


class Matrix:
    """All the cells, or those that ``only`` names by shape and fault, submitted at once."""

    def __init__(self, lab, faults=FAULTS, only=None):
        self.lab = lab
        self.healthy = {shape: Cell(lab, shape, "healthy") for shape in SHAPES}
        keys = only or [(shape, fault) for fault in faults for shape in SHAPES]
        self.cells = {key: Cell(lab, *key) for key in keys}
        for (shape, _), cell in self.cells.items():
            cell.healthy = self.healthy[shape]

    def of(self, fault):
        return [cell for (_, name), cell in self.cells.items() if name == fault]

    def run_on_workers(self):
        lab, control = self.lab, self.lab.app.control
        usual, doomed_queue = queues_of(lab)
        with lab.app.connection() as connection:
            broadcasts = connection.supports_exchange_type("fanout")
        # Room for all that hang until they are terminated.
        room = max(4, len(self.of("terminated")) + 2)
        self.worker = lab.worker(concurrency=room, args=["-Q", usual])
        on_doomed = {"pool": "threads", "concurrency": len(SHAPES), "args": ["-Q", doomed_queue]}
        doomed = lab.worker(**on_doomed)
        if revoked := [cell.ids["X"] for cell in self.of("revoked")]:
            assert len(control.revoke(revoked, reply=True, limit=2, timeout=30)) == 2
        for cell in self.of("terminated") + self.of("worker_killed"):
            cell.submit()
        for cell in self.of("terminated") + self.of("worker_killed"):
            cell.case.wait_started("X")
        for cell in self.of("terminated"):
            lab.seen(
                cell.ids["X"], lambda run, cell=cell: cell.case.states(run).get("X") == "running"
            )
        doomed.kill()
        if terminated := [cell.ids["X"] for cell in self.of("terminated")]:
            control.revoke(terminated, terminate=True)
        # On their own, since a wait for a busy SQLite file counts towards a time limit.
        limited = self.of("soft_limit") + self.of("hard_limit")
        for cell in limited:
            cell.submit()
        for cell in limited:
            cell.case.wait_started("X")
        for cell in [*self.healthy.values(), *self.cells.values()]:
            if cell.result is None:
                cell.submit()
        if broadcasts:
            declared = lab.app.amqp.queues[doomed_queue]
            control.add_consumer(
                doomed_queue,
                exchange_type=declared.exchange.type,
                options={"queue_arguments": declared.queue_arguments},
                destination=[self.worker.name],
            )
        else:
            lab.worker(**on_doomed)


class Outcomes:
    """Checks every cell before any is resumed, and keeps what came of each check."""

    def __init__(self, matrix):
        self.matrix, self.errors, self.passed = matrix, {}, set()
        elsewhere = matrix.lab.new_app()
        self.passed |= self.each("ends", lambda cell: cell.check(elsewhere), matrix.cells)
        for cell in matrix.healthy.values():
            assert matrix.lab.ended(cell.result).state == "succeeded"
        limited = {key for key in matrix.cells if key[1].endswith("_limit")}
        # Those with a time limit go apart, or the crowd could make a mended step overrun it.
        for keys in (matrix.cells.keys() - limited, *([key] for key in sorted(limited))):
            self.each("resumes", lambda cell: cell.resume(), keys)
            self.passed |= self.each("resumes", lambda cell: cell.check_resumed(), keys)

    def each(self, stage, check, keys):
        passed = set()
        for key, cell in self.matrix.cells.items():
            if key not in keys or (stage, *key) in self.errors:
                continue
            try:
                check(cell)
                passed.add((stage, *key))
            except (Exception, pytest.fail.Exception) as error:
                self.errors[(stage, *key)] = error
                # Many hung cells must not take an hour to say so.
                self.matrix.lab.patience = max(1, self.matrix.lab.patience // 2)
        return passed

    def check(self, stage, shape, fault):
        if error := self.errors.get((stage, shape, fault)):
            raise error
        assert (stage, shape, fault) in self.passed, "This cell was never checked."
