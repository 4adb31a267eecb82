"""What Celery documents about chains and errbacks still holds."""

import uuid
from datetime import datetime

import celery
import pytest
from celery import chord, group
from celery.exceptions import ChordError

import failwell
from lab import Boom, Lab
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis")) as lab:
        lab.main = lab.worker(concurrency=3)
        yield lab


def arithmetic(app, divisor):
    add, div = app.tasks["lab.add"], app.tasks["lab.div"]
    return add.s(2, 2) | div.s(divisor) | add.s(10)


def test_a_chain_gives_its_value(lab):
    assert arithmetic(lab.app, 2).delay().get(timeout=30) == 12.0


def test_a_failure_reaches_get_as_itself(lab):
    result = arithmetic(lab.app, 0).delay()
    with pytest.raises(ZeroDivisionError):
        result.get(timeout=30)
    run = lab.ended(result)
    assert [step.state for step in run.steps] == ["succeeded", "failed", "skipped"]
    assert (result.state, result.parent.state) == ("FAILURE", "FAILURE")
    assert (result.parent.parent.state, result.parent.parent.result) == ("SUCCESS", 4)


def test_an_errback_on_the_chain_gets_the_failing_request(lab):
    case = lab.case()
    result = arithmetic(lab.app, 0).on_error(case.errback()).delay()
    lab.ended(result)
    [call] = case.events("errback")
    assert (call["id"], call["type"]) == (result.parent.id, "ZeroDivisionError")
    assert "in div" in call["traceback"]
    assert f"[{result.parent.id}] failed and no errback" not in lab.main.log()


@pytest.mark.expects_log("failed and no errback ran")
def test_an_errback_on_the_last_step_alone_earns_a_hint(lab):
    case = lab.case()
    lab.ended((case.step("X", "exception") | case.step("b").on_error(case.errback())).delay())
    assert case.events("errback") == []
    [hint] = [line for line in lab.main.log().splitlines() if f"[{case.id('X')}] failed" in line]
    assert "Put .on_error() on the whole chain" in hint


def test_a_failure_keeps_its_full_traceback(lab):
    case = lab.case()
    result = case.step("X", "exception").delay()
    assert "in throw" in lab.ended(result).cause.error.traceback
    assert "in throw" in result.traceback


@pytest.mark.parametrize(("task", "name"), [("bound_errback", "bound"), ("id_errback", "by id")])
def test_each_kind_of_errback_is_called_once(lab, task, name):
    case = lab.case()
    result = (case.step("X", "exception") | case.step("b")).on_error(case.task(task)).delay()
    [call] = case.wait("errback")
    assert call["name"] == name
    assert call.get("id", case.id("X")) == case.id("X")
    assert len(lab.ended(result).steps) == 2


def test_a_groups_errback_runs_for_each_failed_member_and_on_end_once(lab):
    case = lab.case()
    members = group([case.step(f"X{n}", "exception") for n in range(5)] + [case.step("s")])
    run = lab.ended(failwell.on_end(members.on_error(case.errback()), case.task("ended")).delay())
    assert len(case.events("errback")) == 5
    [ended] = case.wait("ended")
    assert ended["summary"] == {
        "id": run.id,
        "state": "failed",
        "counts": {"failed": 5, "succeeded": 1},
        "cause": {
            "id": run.cause.id,
            "task": "lab.step",
            "state": "failed",
            "type": "Boom",
            "message": "it broke",
        },
    }


def test_on_end_runs_only_for_the_states_that_it_names(lab):
    case = lab.case()
    workflow = case.step("a") | case.step("b")
    failwell.on_end(workflow, case.task("ended", name="bad"), when="Failed, stopped")
    failwell.on_end(workflow, case.task("ended", name="good"), when=["succeeded"])
    lab.ended((workflow | case.step("c")).delay())
    case.wait("ended")
    assert case.names("ended") == ["good"]


def test_a_doomed_chord_answers_at_once_and_calls_its_errback_after_the_last_member(lab):
    case = lab.case()
    header = [case.step("slow", gate="go"), case.step("X", "exception")]
    result = chord(header, case.step("b")).on_error(case.errback()).delay()
    with pytest.raises(ChordError) as caught:
        lab.new_app().AsyncResult(result.id).get(timeout=30)
    assert isinstance(caught.value.__cause__, Boom)
    assert (case.events("errback"), lab.report(result).state) == ([], "running")
    case.open()
    lab.ended(result)
    assert len(case.events("errback")) == 1


@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.parametrize("first", ["stop", "exception"])
def test_a_failure_outranks_a_stop(lab, first):
    case = lab.case()
    second = "exception" if first == "stop" else "stop"
    header = [case.step("early", first), case.step("late", second, gate="go")]
    result = chord(header, case.step("b")).on_error(case.errback()).delay()
    case.wait("after_return")
    case.open()
    assert lab.ended(result).state == "failed"
    assert case.result("b").state == "FAILURE"
    assert [call["cause"] for call in case.events("errback")] == ["Boom"]


def test_a_chord_with_a_group_for_a_body_calls_its_errback_for_each_task_and_resumes(lab):
    case = lab.case()
    workflow = chord([case.step("s"), case.step("X", "exception")], group(case.steps("bc")))
    result = workflow.on_error(case.errback()).delay()
    lab.ended(result)
    assert (case.result("b").state, case.result("c").state) == ("FAILURE", "FAILURE")
    assert [call["id"] for call in case.events("errback")] == [case.id("b"), case.id("c")]
    case.mend()
    assert lab.resume(result).get(timeout=30) == ["b([s(), X()])", "c([s(), X()])"]


def test_a_link_callback_is_part_of_the_run_but_not_its_value(lab):
    case = lab.case()
    result = case.step("X", "exception").apply_async(link=case.task("step", name="callback"))
    lab.ended(result)
    case.mend()
    assert lab.resume(result).get(timeout=30) == "X()"
    assert [step.state for step in lab.ended(result).steps] == ["succeeded", "succeeded"]
    assert case.names("done") == ["X", "callback"]


def test_a_signature_that_is_used_twice_runs_twice(lab):
    case = lab.case()
    twice = case.step("a")
    lab.ended(group(twice, twice).delay())
    twice.delay()
    assert len(case.wait("done", 3)) == 3


def test_a_task_sees_its_own_headers_and_not_ours(lab):
    case = lab.case()
    failwell.allow_failure(case.step("a")).apply_async(headers={"tenant": "acme"}).get(timeout=30)
    assert case.events("start")[0]["headers"] == {"tenant": "acme"}


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize("shape", ["task", "chord"])
def test_a_result_is_stored_as_plain_celery_stores_it(servers, extended, shape):
    """On Redis, failwell writes results itself."""
    settings = {"result_extended": extended, "result_expires": 500, "timezone": "Asia/Tokyo"}
    with Lab(*servers("redis"), **settings) as lab:
        backend, stored = lab.app.backend, {}
        for install in (True, False):
            backend.store_result("again", "older", "STARTED")
            backend.store_result("done", "older", "SUCCESS")
            with lab.worker(pool="solo", name="same@test", install=install):
                for use in ("done", "again", "new"):
                    step = lab.app.signature("lab.add", (1, 2), task_id=use, parent_id="before")
                    last = lab.app.tasks["lab.add"].si(3, 4).set(task_id=f"after-{use}")
                    workflow = chord([step], last) if shape == "chord" else step.set(link=last)
                    workflow.delay()
                    wait_for(lambda use=use: backend.client.exists(f"celery-task-meta-after-{use}"))
            for use in ("done", "again", "new"):
                key = backend.get_key_for_task(use)
                meta = backend.decode(backend.client.get(key))
                # Only the time zone of the one, and the presence of the other, can be the same.
                zone = datetime.fromisoformat(meta["date_done"]).utcoffset()
                meta |= {"date_done": zone, "group_id": "group_id" in meta}
                stored[install, use] = (meta, 400 < backend.client.ttl(key) <= 500)
                backend.client.delete(key, f"celery-task-meta-after-{use}")
        for use, value in (("done", "older"), ("again", 3), ("new", 3)):
            assert stored[True, use] == stored[False, use]
            assert (stored[True, use][0]["result"], stored[True, use][1]) == (value, True)


def test_a_retry_from_on_failure_runs(lab):
    case = lab.case()
    case.step("X", "exception", retry_on_failure=True).delay()
    assert case.wait("done")[0]["name"] == "X"


@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery 5.6 cannot store a result under one")
@pytest.mark.parametrize(
    ("fault", "state", "calls"), [("exception", "failed", 1), ("stop", "stopped", 0)]
)
def test_an_id_may_be_a_uuid_object(lab, fault, state, calls):
    case, task_id = lab.case(), uuid.uuid4()
    case.step("X", fault).on_error(case.errback()).apply_async(task_id=task_id)
    assert (lab.ended(task_id).state, len(case.events("errback"))) == (state, calls)


def test_a_delay_of_the_same_task_as_a_callback_is_a_run_of_its_own(lab):
    case = lab.case()
    result = case.task("spawn").apply_async(link=case.task("step", name="callback"))
    assert lab.ended(result.get(timeout=30)).parent == lab.ended(result).id


def test_chunks_take_on_end_and_allow_failure(lab):
    case = lab.case()
    chunks = failwell.allow_failure(lab.app.tasks["lab.div"].chunks([(1, 0), (2, 2)], 1), "none")
    assert failwell.on_end(chunks, case.task("ended")).delay().get(timeout=30) == ["none", [1.0]]
    assert case.wait("ended")[0]["summary"]["state"] == "partial"


def test_a_backends_own_mark_as_failure_still_runs(servers):
    broker, url = servers("redis")
    with Lab(broker, f"lab.tasks:WatchedBackend+{url}") as lab:
        lab.worker(pool="solo")
        case = lab.case()
        lab.ended((case.step("X", "exception") | group(case.steps("bc"))).delay())
        assert lab.app.backend.client.get(f"marked {case.id('X')}") == b"1"
        assert case.result("c").state == "FAILURE"
