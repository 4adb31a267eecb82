"""A chord joins, or fails with its errback, whatever goes away while it waits."""

import signal

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from lab import Lab
from support import wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log("is lost", "finished late", "is away")]

VICTIM = ["-Q", "victim"]


@pytest.fixture(scope="module")
def counting(servers):
    with Lab(*servers("redis"), failwell_lease="1s", result_expires=2) as lab:
        lab.worker(pool="threads", concurrency=6, args=["-Q", "celery"])
        yield lab


@pytest.fixture(scope="module")
def polling(servers):
    with Lab(*servers("sqlite"), failwell_lease="1s", result_expires=2) as lab:
        lab.worker(pool="threads", concurrency=6, args=["-Q", "celery"])
        yield lab


def body_got(case):
    """From the diary, since a result here expires too soon to count on."""
    wait_for(lambda: "b" in case.names("start") or case.events("errback"), what="the join")
    return [start["inputs"] for start in case.events("start") if start["name"] == "b"]


@pytest.mark.parametrize("kind", ["counting", "polling"])
def test_it_joins_though_a_member_takes_longer_than_result_expires(request, kind):
    lab = request.getfixturevalue(kind)
    flat, nested, lone = lab.case(), lab.case(), lab.case()
    inner = nested.step("s") | group(nested.steps("tu"))
    for case, quick in ((flat, flat.step("t")), (nested, inner)):
        header = [quick, case.step("slow", gate="go")]
        chord(header, case.step("b")).on_error(case.errback()).delay()
    flat.wait("after_return")
    nested.wait("after_return", 3)
    lone.step("a").delay()
    lone.wait("after_return")

    def has_expired():
        lab.app.tasks["celery.backend_cleanup"]()
        return lone.result("a").state == "PENDING"

    wait_for(has_expired)
    flat.open()
    nested.open()
    assert body_got(flat) == [[["t()", "slow()"]]]
    assert body_got(nested) == [[[["t(s())", "u(s())"], "slow()"]]]


def test_a_failed_chords_count_expires_as_results_do(counting):
    case, backend = counting.case(), counting.app.backend
    result = chord([case.step("X", "exception")], case.step("b")).delay()
    assert counting.ended(result).state == "failed"
    wait_for(lambda: not backend.client.keys(backend.get_key_for_group(result.parent.id, "*")))


@pytest.fixture(scope="module")
def lasting(servers):
    """A chord that counts, with results that stay."""
    with Lab(*servers("redis"), failwell_lease="1s") as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        yield lab


def test_a_cold_shutdown_in_the_join_loses_neither_the_errback_nor_the_body(lasting):
    lab, mishap = lasting, {"lab_mishap": "hang_in_joins"}
    # The fault of the first member, and of the last.
    faults = [(None, None), ("exception", None), (None, "exception")]
    healthy, *failing = cases = [lab.case() for _ in faults]
    with lab.worker(concurrency=3, settings=mishap, args=VICTIM) as victim:
        for case, (first, last) in zip(cases, faults, strict=True):
            header = [case.step("s", first), case.step("t", last, gate="go").set(queue="victim")]
            chord(header, case.step("b")).on_error(case.errback()).delay()
            case.wait("after_return")
            case.open()
        wait_for(lambda: victim.log().count("It hangs in a join.") == 3)
        victim.signal(signal.SIGQUIT)
        wait_for(lambda: not victim.alive())
    for case in failing:
        assert (lab.ended(case.id("b")).state, len(case.events("errback"))) == ("failed", 1)
        case.mend()
        lab.app.control.add_consumer("victim")
        assert lab.resume(case.id("b"), rerun_lost=True).get(timeout=30) == "b([s(), t()])"
    assert healthy.result("b").get(timeout=30) == "b([s(), t()])"
    assert (lab.ended(healthy.id("b")).state, healthy.names("start")) == ("succeeded", [*"bst"])


def test_a_kill_between_two_nested_joins_does_not_lose_the_errback(lasting):
    case, settings = lasting.case(), {"lab_mishap": "lose_a_process_failing_an_outer_chord"}
    with lasting.worker(concurrency=1, settings=settings | {"worker_lost_wait": 0.1}, args=VICTIM):
        last = case.step("t", gate="go").set(queue="victim")
        inner = chord([case.step("X", "exception"), last], case.step("u"))
        result = chord([inner, case.step("v")], case.step("b")).on_error(case.errback()).delay()
        case.wait("after_return", 2)
        lasting.seen(
            result, lambda run: run.counts.get("failed") == run.counts.get("succeeded") == 1
        )
        case.open()
        run = lasting.ended(result)
    assert "Its process died after it had succeeded" in str(run)
    assert (run.state, len(case.events("errback"))) == ("failed", 1)


def test_a_poll_does_not_join_what_a_lost_member_stored_late(servers):
    with Lab(*servers("sqlite"), failwell_lease="1s") as lab:
        lab.worker(pool="threads", concurrency=3, args=["-Q", "celery"])
        victim = lab.worker(
            pool="solo", settings={"lab_mishap": "pause_before_storing"}, args=VICTIM
        )
        case = lab.case()
        header = [case.step("s", gate="go"), case.step("X").set(queue="victim")]
        result = chord(header, case.step("b")).on_error(case.errback()).delay()
        lab.seen(result, lambda run: case.states(run).get("X") == "lost")
        victim.signal(signal.SIGCONT)
        wait_for(lambda: case.result("X").state == "SUCCESS")
        case.open()
        assert case.states(lab.ended(result)) == {"s": "succeeded", "X": "lost", "b": "skipped"}
        assert [call["cause"] for call in case.events("errback")] == ["WorkerLostError"]
        with pytest.raises(ChordError):
            case.result("b").get(timeout=30)
        resumed = lab.resume(result, done={case.id("X"): "by hand"})
        assert resumed.get(timeout=30) == "b([s(), by hand])"
