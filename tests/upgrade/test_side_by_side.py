"""In the middle of a deploy: one worker of the release and one of today's source share runs.

Each test runs both ways round. ``here`` and ``there`` name a version, and also its worker's queue.
"""

from functools import partial

import pytest
from celery import chord

import failwell
from lab.versions import needs_celery
from support import wait_for
from upgrade.rig import LEASE, NEW, OLD, Rig

pytestmark = pytest.mark.worker

#: How many ended runs of each kind the worker `here` keeps. The other keeps them all.
KEPT = 3


class Deploy:
    def __init__(self, rig, here, there):
        self.rig, self.here, self.there, self.case = rig, here, there, rig.case
        bounds = {"failwell_keep_succeeded": KEPT, "failwell_keep_unsuccessful": KEPT}
        # The default queue has Celery's own polling task.
        rig.worker(here, f"{here},celery", **bounds)
        self._other = None

    def other_worker(self):
        if not (self._other and self._other.alive()):
            self._other = self.rig.worker(self.there, self.there)
        return self._other

    def publish(self, version, case, workflow):
        self.rig.ask(version, "publish", case.watched(workflow, self.here))

    def ended(self, case):
        """The state of the run and of each step, on which the two versions must agree."""
        runs = [case.ended(version) for version in (self.here, self.there)]
        ours, theirs = [(run["id"], run["state"], run["gaps"], case.states(run)) for run in runs]
        assert ours == theirs
        assert not runs[0]["gaps"]
        return runs[0]["state"], case.states(runs[0])


@pytest.fixture(
    scope="module",
    params=[(store, *pair) for store in ("redis", "postgres") for pair in ((OLD, NEW), (NEW, OLD))],
    ids="-".join,
)
def shared(request, servers, released):
    needs_celery((5, 6, 3), "the support of failwell 0.1.0")
    store, here, there = request.param
    with Rig(released, *servers(store)) as rig:
        yield Deploy(rig, here, there)


@pytest.fixture
def deploy(shared):
    shared.other_worker()
    return shared


def test_a_chain_crosses_both(deploy):
    case, here, there = deploy.case("chain"), deploy.here, deploy.there
    steps = case.step("a", there) | case.step("X", here) | case.step("b", there)
    deploy.publish(here, case, steps)
    assert deploy.ended(case) == ("succeeded", dict.fromkeys("aXb", "succeeded"))
    assert case.diary("start") == [("a", there), ("X", here), ("b", there)]
    assert (case.value("b"), case.names("ended", 1)) == ("b(X(a()))", ["succeeded"])


def joined(deploy, case, **how):
    header = [case.step("a", deploy.here), case.step("X", deploy.there, **how)]
    return chord(header, case.step("b", deploy.here), app=case.app)


def test_a_chord_crosses_both(deploy):
    case, here, there = deploy.case("chord"), deploy.here, deploy.there
    deploy.publish(there, case, joined(deploy, case))
    assert deploy.ended(case) == ("succeeded", dict.fromkeys("aXb", "succeeded"))
    assert sorted(case.diary("start")) == [("X", there), ("a", here), ("b", here)]
    assert (case.value("b"), case.names("ended", 1)) == ("b([a(), X()])", ["succeeded"])


def test_a_run_that_start_recorded_crosses_both_once(deploy):
    case, here, there = deploy.case("started"), deploy.here, deploy.there
    for _ in range(2):
        steps = case.step("a", there) | case.step("X", here) | case.step("b", there)
        failwell.start(steps, key="order-1", deadline="1h")
        assert deploy.ended(case) == ("succeeded", dict.fromkeys("aXb", "succeeded"))
    assert case.diary("start") == [("a", there), ("X", here), ("b", there)]
    assert deploy.rig.ask(NEW, "report", "order-1")["key"] == "order-1"


def undoable(case, name, queue, undo_on=NEW, **how):
    undo = case.task("step", name=f"un{name}", **how).set(queue=undo_on)
    return failwell.undoable(case.step(name, queue), undo)


@pytest.mark.parametrize("undo_on", [NEW, OLD])
def test_the_release_never_takes_a_roll_back_forward(deploy, undo_on):
    case, ask = deploy.case(f"undo-{undo_on}"), deploy.rig.ask
    case.break_down()
    steps = undoable(case, "a", NEW, fault="raise") | undoable(case, "b", NEW, undo_on)
    failwell.start(steps | case.step("X", NEW, fault="raise"))
    case.ended()
    ask(NEW, "roll_back", case.id("X"))
    if not case.ended()["cause"]["arguments"].count("una"):
        ask(NEW, "resume", case.id("X"))  # The release has ended the run after its own undo.
    case.seen(lambda run: run["state"] == "failed" and "una" in run["cause"]["arguments"])
    case.mend()
    assert "has no saved message" in ask(OLD, "resume", case.id("X"), refusable=True)
    ask(NEW, "resume", case.id("X"))
    assert case.ended()["state"] == "rolled_back"
    assert "has no saved message" in ask(OLD, "resume", case.id("X"), refusable=True)
    assert case.names("start") == ["a", "b", "X", "unb", "una", "una"]
    failwell.forget(case.id("X"), app=case.app)  # It would count toward KEPT.


def test_a_step_that_ran_on_the_release_stops_a_roll_back(deploy):
    """With no ``start``, the journal has not even heard that it was undoable."""
    case = deploy.case("undo-unsaved")
    case.break_down()
    steps = undoable(case, "a", OLD) | case.step("p", NEW) | undoable(case, "b", NEW)
    (steps | case.step("X", NEW, fault="raise")).delay()
    case.ended()
    with pytest.raises(failwell.FailwellError, match=rf"\[{case.id('a')}\] ran on .* older"):
        failwell.roll_back(case.id("X"), app=case.app)
    failwell.forget(case.id("X"), app=case.app)


def chained(deploy, case, **how):
    middle = case.step("X", deploy.there, **how)
    return case.step("a", deploy.here) | middle | case.step("b", deploy.here)


@pytest.mark.parametrize(
    ("shape", "error", "value"),
    [(chained, "Boom", "b(X(a()))"), (joined, "ChordError", "b([a(), X()])")],
    ids=["chain", "chord"],
)
@pytest.mark.parametrize("resumer", ["here", "there"])
def test_a_failure_is_resumed_by_either_version(deploy, resumer, shape, error, value):
    case = deploy.case(f"{shape.__name__}-{resumer}")
    case.break_down()
    deploy.publish(deploy.here, case, shape(deploy, case, fault="raise"))
    assert deploy.ended(case) == ("failed", {"a": "succeeded", "X": "failed", "b": "skipped"})
    assert (case.names("errback", 1), case.names("ended", 1)) == ([error], ["failed"])
    case.mend()
    deploy.rig.ask(getattr(deploy, resumer), "resume", case.id("X"))
    assert deploy.ended(case) == ("succeeded", dict.fromkeys("aXb", "succeeded"))
    assert (case.value("b"), sorted(case.names("start"))) == (value, ["X", "X", "a", "b"])
    assert (case.names("errback"), case.names("ended", 2)) == ([error], ["failed", "succeeded"])


def test_a_run_that_one_ended_alone_is_reported_and_resumed_by_the_other(deploy):
    case, here, there = deploy.case("alone"), deploy.here, deploy.there
    case.break_down()
    deploy.rig.ask(there, "publish", case.step("X", there, fault="raise"))
    assert deploy.ended(case) == ("failed", {"X": "failed"})
    [ours], [theirs] = (case.report(version)["steps"] for version in (here, there))
    assert (ours["error"]["type"], ours["error"]["message"]) == ("Boom", "it broke")
    assert "raise Boom" in ours["error"]["traceback"]
    assert (ours["error"], ours["arguments"]) == (theirs["error"], theirs["arguments"])
    case.mend()
    deploy.rig.ask(here, "resume", case.id("X"))
    assert deploy.ended(case) == ("succeeded", {"X": "succeeded"})
    assert (case.value("X"), case.names("start")) == ("X()", ["X", "X"])


def test_a_cancel_by_one_is_obeyed_by_the_other(deploy):
    case, here, there = deploy.case("cancel"), deploy.here, deploy.there
    case.break_down()
    deploy.publish(here, case, case.step("X", there, fault="hang") | case.step("b", there))
    case.seen(lambda run: case.states(run)["X"] == "running", here)
    deploy.rig.ask(here, "cancel", case.id("X"))
    case.mend()
    assert deploy.ended(case)[0] == "cancelled"
    assert (case.names("ended", 1), case.names("start")) == (["cancelled"], ["X"])


@pytest.mark.expects_log(r"^The journal dropped \d+ ")
def test_one_prunes_the_oldest_runs_of_the_other_and_leaves_the_rest_whole(deploy):
    here, there = deploy.here, deploy.there
    good, bad = ([deploy.case(f"{kind}{n}") for n in range(KEPT + 1)] for kind in ("good", "bad"))
    for case in good + bad:
        case.break_down()
        fault = "raise" if case in bad else None
        deploy.rig.ask(there, "publish", case.step("X", there, fault=fault))
        case.ended(there)
    for version in (here, there):
        for oldest in (good[0], bad[0]):
            wait_for(lambda: not oldest.report(version), what="the pruning")  # noqa: B023
    for case in good[1:]:
        assert deploy.ended(case) == ("succeeded", {"X": "succeeded"})
    for case, version in zip(bad[1:], (here, there, here), strict=True):
        assert deploy.ended(case) == ("failed", {"X": "failed"})
        case.mend()
        deploy.rig.ask(version, "resume", case.id("X"))
        assert deploy.ended(case) == ("succeeded", {"X": "succeeded"})


@pytest.mark.expects_log(r"shop\.step\[doomed-X\] is lost", r"^The journal dropped \d+ ")
def test_one_ends_a_step_of_the_other_only_once_that_is_dead(deploy):
    doomed, slow = deploy.case("doomed"), deploy.case("slow")
    here, there = deploy.here, deploy.there
    doomed.break_down()
    deploy.publish(here, doomed, chained(deploy, doomed, fault="hang"))
    doomed.names("start", 2)
    # Long enough for a heartbeat that the other version cannot read to count as a death.
    deploy.publish(here, slow, slow.step("X", there, seconds=1.7 * LEASE))
    assert deploy.ended(slow) == ("succeeded", {"X": "succeeded"})
    assert doomed.states(doomed.report(here))["X"] == "running"

    deploy.other_worker().kill()
    assert deploy.ended(doomed) == ("failed", {"a": "succeeded", "X": "lost", "b": "skipped"})
    assert doomed.diary("errback") == [("WorkerLostError", here)]
    deploy.rig.ask(there, "resume", doomed.id("X"), done={doomed.id("X"): "by hand"})
    assert deploy.ended(doomed)[0] == "succeeded"
    assert (doomed.value("b"), doomed.names("start")) == ("b(by hand)", ["a", "X", "b"])


def test_neither_version_brings_an_erased_run_back(deploy):
    case, rig = deploy.case("erased"), deploy.rig
    case.break_down()
    with rig.app.connection() as connection, connection.SimpleQueue("aside") as aside:
        case.step("X", "aside", fault="raise").delay()
        message = aside.get(timeout=30)
        message.ack()
        kinds = {name: getattr(message, name) for name in ("content_type", "content_encoding")}
        deliver = partial(
            connection.Producer().publish, message.body, headers=message.headers, **kinds
        )
        deliver(routing_key=deploy.there)
        run = case.ended()["id"]
        failwell.forget(run, app=rig.app)
        for queue in (deploy.here, deploy.there):
            deliver(routing_key=queue)
            later = deploy.case(f"after-erased-{queue}")
            later.step("X", queue).delay()
            later.value("X")
    assert case.names("start") == ["X"]
    assert (case.report(OLD), case.report(NEW)) == (None, None)
