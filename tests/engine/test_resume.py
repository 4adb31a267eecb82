"""``resume``, beyond the matrix."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group

import failwell
from lab import Boom, Lab
from support import Proxy, wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis"), accept_content=["json", "msgpack"]) as lab:
        lab.worker(concurrency=3, args=["-Q", "celery,special"])
        yield lab


def failed_chain(lab):
    case = lab.case()
    result = (case.step("a") | case.step("X", "exception") | case.step("b")).delay()
    lab.ended(result)
    return case, result


def test_the_message_goes_again_as_it_first_went(lab):
    case = lab.case()
    step = case.step("X", "retries", blob=b"\xff\x00")
    step.stamp(batch="nightly")
    options = {"serializer": "msgpack", "compression": "gzip", "queue": "special", "priority": 3}
    result = step.apply_async((b"\xfe",), headers={"tenant": "acme"}, **options)
    lab.ended(result)
    case.mend()
    lab.resume(result).get(timeout=30)
    first, *_, again = case.events("start")
    assert again == first
    assert (first["queue"], first["priority"], first["stamps"]) == (
        "special",
        3,
        {"batch": "nightly"},
    )
    run = lab.ended(result)
    assert [one.state for one in run.steps[0].attempts] == [
        "retried",
        "retried",
        "failed",
        "succeeded",
    ]
    assert run.resumes == 1


@pytest.mark.expects_log("stopped: access revoked")
def test_a_resumed_run_can_fail_again_in_another_branch(lab):
    case = lab.case()
    header = [case.step("X", "exception") | case.step("Y", "stop"), case.step("Z", "exception")]
    result = chord([*header, case.step("s")], case.step("b")).on_error(case.errback()).delay()
    for mended, state in (("X", "failed"), ("Z", "stopped"), ("Y", "succeeded")):
        lab.ended(result)
        case.mend(mended)
        resumed = lab.resume(result)
        assert lab.ended(result).state == state
    assert resumed.get(timeout=30) == "b([Y(X()), Z(), s()])"
    assert (case.names("done"), len(case.events("errback"))) == (["X", "Y", "Z", "b", "s"], 2)


def test_a_failure_that_the_publisher_never_read_does_not_haunt_the_resume(lab):
    case = lab.case()
    result = case.step("X", "exception", gate="go").delay()
    case.open()
    lab.ended(result.id)
    case.mend()
    assert lab.resume(result.id).get(timeout=30) == "X()"


def test_it_resumes_right_after_get_has_raised(lab):
    for _ in range(10):
        case = lab.case()
        result = (case.step("X", "exception") | case.step("b")).delay()
        with pytest.raises(Boom):
            result.get(timeout=30)
        case.mend()
        assert lab.resume(result).get(timeout=30) == "b(X())"


@pytest.mark.parametrize("results", ["redis", "sqlite"])
def test_a_chord_resumes_after_its_results_have_expired(servers, results):
    broker, backend = servers(results)
    with Lab(broker, backend, failwell_backend=broker) as lab:
        lab.worker(pool="threads")
        case = lab.case()
        spread = case.step("a") | group(case.steps("st"))
        joined = chord(
            [spread, case.step("u"), case.step("X", "exception")], case.step("b")
        ).delay()
        plain = group(case.step("v"), case.step("Y", "exception")).delay()
        for result in (joined, plain):
            lab.ended(result)
        if results == "redis":
            lab.app.backend.client.flushdb()
        else:
            for name in "astuXbvY":
                case.result(name).forget()
        case.mend()
        assert lab.resume(joined).get(timeout=30) == "b([[s(a()), t(a())], u(), X()])"
        resumed = lab.resume(plain)
        assert (resumed.id, resumed.get(timeout=30)) == (plain.id, ["v()", "Y()"])
        assert case.names("done") == sorted("astuXbvY")


def test_a_chord_resumes_with_members_whose_results_are_ignored(lab):
    case = lab.case()
    header = [case.step("s", task="silent"), case.step("X", "exception", "silent")]
    result = chord(header, case.step("b")).delay()
    lab.ended(result)
    case.mend()
    assert lab.resume(result).get(timeout=30) == "b([s(), X()])"


def test_a_revoke_after_the_resume_still_counts(lab):
    case = lab.case()
    lab.app.control.revoke([case.id("X"), case.id("b")], reply=True, limit=1, timeout=30)
    result = (case.step("X", gate="go") | case.step("b")).delay()
    assert lab.ended(result).state == "cancelled"
    lab.resume(result)
    case.wait_started("X")
    lab.app.control.revoke(case.id("b"), reply=True, limit=1, timeout=30)
    case.open()
    assert case.states(lab.ended(result)) == {"X": "succeeded", "b": "cancelled"}


def test_an_old_revoke_stays_old_when_a_worker_with_another_clock_joins(lab):
    case = lab.case()
    lab.app.control.revoke(case.id("X"), reply=True, limit=1, timeout=30)
    result = case.step("X").delay()
    assert lab.ended(result).state == "cancelled"
    theirs = {case.id("X"): (time.monotonic() + 3600, case.id("X"))}
    assert lab.app.control.inspect(limit=1, timeout=30).hello("older@host", theirs)
    assert lab.resume(result).get(timeout=30) == "X()"


def test_a_resumed_result_comes_though_the_first_is_collected_meanwhile(lab):
    case = lab.case()
    lab.ended((case.step("X", "exception") | case.step("b", gate="go")).delay())
    first = [case.result("b")]
    first[0].get(timeout=30, propagate=False)
    case.mend()

    def let_go():
        first.clear()
        gc.collect()
        case.open()

    assert lab.resume(case.id("b")).get(timeout=10, on_interval=let_go) == "b(X())"


def test_a_run_revoked_by_stamp_resumes(lab):
    case = lab.case()
    workflow = case.step("a") | case.step("b")
    workflow.stamp(job=case.name)
    lab.app.control.revoke_by_stamped_headers({"job": case.name}, reply=True, limit=1, timeout=30)
    result = workflow.delay()
    assert lab.ended(result).state == "cancelled"
    assert lab.resume(result).get(timeout=30) == "b(a())"


def test_two_resumes_at_once_start_the_work_once(lab):
    case, result = failed_chain(lab)
    case.mend()
    apps, gun = [lab.new_app() for _ in range(4)], threading.Barrier(4)

    def attempt(app):
        gun.wait()
        try:
            return bool(failwell.resume(result.id, app=app))
        except failwell.CannotResume:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(attempt, apps)) == 1
    assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["X", "X", "a", "b"])


@pytest.mark.parametrize("moment", ["before preparing", "after resending"])
@pytest.mark.parametrize("repeated", [True, False])
def test_a_resume_that_dies_half_way_loses_nothing(lab, moment, repeated):
    case = lab.case()
    header = [case.step("X", "exception"), case.step("Y", "exception"), case.step("s")]
    result = chord(header, case.step("b")).delay()
    lab.ended(result)
    case.mend()
    program = f"import failwell, lab.app; failwell.resume({result.id!r}, app=lab.app.app)"
    env = lab.environment({"lab_die": moment})
    assert subprocess.run([sys.executable, "-c", program], env=env, check=False).returncode == -9
    if repeated:
        try:
            lab.resume(result)
        except failwell.CannotResume as refusal:
            assert "just been resumed" in str(refusal)  # noqa: PT017 - a worker got there first
    assert lab.ended(result).state == "succeeded"
    assert case.result("b").get(timeout=30) == "b([X(), Y(), s()])"
    assert case.names("done") == ["X", "Y", "b", "s"]


def test_a_broker_that_is_down_changes_nothing(lab, redis_server):
    case, result = failed_chain(lab)
    case.mend()
    with Proxy(redis_server) as proxy:
        app = lab.new_app(broker_url=proxy.through(lab.settings["broker_url"]))
        proxy.cut()
        with pytest.raises(failwell.CannotResume, match="unreachable"):
            failwell.resume(result.id, app=app)
        assert (lab.report(result).state, case.result("b").state) == ("failed", "FAILURE")
        proxy.heal()
        assert failwell.resume(result.id, app=app).get(timeout=30) == "b(X(a()))"


def test_refusals_give_the_reason_and_change_nothing(lab):
    case, failed = failed_chain(lab)
    running = case.step("slow", gate="go").delay()
    succeeded = case.step("fine").delay()
    allowed = failwell.allow_failure(case.step("Y", "exception")).delay()
    expired = case.step("Z").apply_async(expires=-1)
    lab.seen(running)
    for result, options, reason in (
        (running, {}, "still running"),
        (succeeded, {}, "has succeeded"),
        (allowed, {}, "allowed failure"),
        (expired, {}, "rerun_expired=True"),
        (failed, {"done": {case.id("a"): 1}}, f"Those are: {case.id('X')}"),
        (failed, {"done": {case.id("X"): object()}}, "not JSON serializable"),
    ):
        before = (lab.report if result is running else lab.ended)(result).as_dict()
        with pytest.raises(failwell.CannotResume, match=reason):
            lab.resume(result, **options)
        assert lab.report(result).as_dict() == before
    with pytest.raises(failwell.UnknownRun):
        lab.resume("no-such-id")
    case.open()
    wait_for(running.ready)


def test_a_saved_message_is_decoded_only_if_the_app_accepts_it(lab):
    case = lab.case()
    result = case.step("X", "exception").apply_async(serializer="msgpack")
    lab.ended(result)
    with pytest.raises(failwell.CannotResume, match="accept_content"):
        failwell.resume(result.id, app=lab.new_app(accept_content=["json"]))


@pytest.mark.expects_log("is unreachable")
def test_a_resumer_that_has_just_met_an_outage_leaves_nothing_in_its_spool(lab):
    case, app = lab.case(), lab.new_app()
    result = (case.step("X", "exception") | case.step("b")).delay()
    lab.ended(result)
    journal = app.failwell_context.journal
    journal._went_down(failwell.JournalUnavailable("away"))
    resumed = failwell.resume(result, done={case.id("X"): "given"}, app=app)
    assert journal.spool.files() == []
    assert resumed.get(timeout=30) == "b(given)"
