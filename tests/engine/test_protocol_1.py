"""``task_protocol = 1``, which has a message's headers in its body and makes links of a chain."""

import pytest
from celery import chord

from failwell import allow_failure, on_end
from lab import Lab

pytestmark = [pytest.mark.worker, pytest.mark.expects_log("^task_protocol is 1")]


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis"), task_protocol=1, failwell_stalled_after="1s") as lab:
        lab.own_worker = lab.worker()
        yield lab


def test_the_worker_says_what_it_cannot_mend(lab):
    assert "set task_protocol = 2" in lab.own_worker.log()


def test_a_chain_ends_and_resumes_and_on_end_hears_of_both(lab):
    case = lab.case()
    workflow = case.step("a") | case.step("X", "exception") | case.step("b")
    result = on_end(workflow, case.task("ended")).delay()
    assert case.states(lab.ended(result)) == {"a": "succeeded", "X": "failed", "b": "skipped"}
    assert case.result("b").state == "FAILURE"
    case.wait("ended")
    case.mend()
    assert lab.resume(result).get(timeout=30) == "b(X(a()))"
    heard = [event["summary"]["state"] for event in case.wait("ended", 2)]
    assert heard == ["failed", "succeeded"]


@pytest.mark.parametrize(
    ("fault", "task"), [("exception", "step"), ("retries", "step"), (None, "unknown")]
)
def test_allow_failure_gives_its_default(lab, fault, task):
    case = lab.case()
    risky = allow_failure(case.step("X", fault, task) | case.step("Y"), default="none")
    result = (case.step("a") | risky | case.step("b")).delay()
    assert (result.get(timeout=30), lab.ended(result).state) == ("b(none)", "partial")
    assert "Y" not in case.names("start")


def test_allow_failure_in_a_chord(lab):
    case = lab.case()
    header = [allow_failure(case.step("X", "exception"), default="none")]
    assert chord(header, case.step("b")).delay().get(timeout=30) == "b([none])"


def test_an_unregistered_task_ends_its_chain(lab):
    case = lab.case()
    result = (case.step("a") | case.step("X", task="unknown") | case.step("b")).delay()
    assert case.states(lab.ended(result)) == {"a": "succeeded", "X": "failed", "b": "skipped"}
    assert (case.result("X").state, case.result("b").state) == ("FAILURE", "FAILURE")


@pytest.mark.expects_log("stalled")
def test_a_message_that_the_broker_lost_is_sent_again(lab):
    case = lab.case()
    result = (case.step("a") | case.step("b").set(queue="lossy") | case.step("c")).delay()
    lab.seen(result, lambda run: run.steps[0].state == "succeeded")
    with lab.app.connection() as connection:
        assert connection.default_channel.queue_purge("lossy") == 1
    lab.app.control.add_consumer("lossy")
    lab.seen(result, lambda run: run.stalled)
    lab.resume(result)
    assert result.get(timeout=30) == "c(b(a()))"
