"""A chord joins, or fails with its errback, whatever goes away while it waits."""

import os
import signal
from itertools import product

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from failwell.core import records
from failwell.maintenance import sweeper
from lab import Lab
from support import Redis, wait_for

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


@pytest.mark.parametrize("teller_dies", [False, True])
def test_ending_a_dead_member_leaves_the_errback_to_the_step_in_the_join(lasting, teller_dies):
    case, settings = lasting.case(), {"lab_mishap": "stand_still_where_asked"}
    settings |= {"worker_lost_wait": 0.1}
    with lasting.worker(concurrency=2, settings=settings, args=["-Q", "pair"]):
        header = [case.step("s", still="before closing"), case.step("X", "exception", gate="go")]
        flow = chord([one.set(queue="pair") for one in header], case.step("b"))
        result = flow.on_error(case.errback(gate="told")).delay()
        case.wait("still")
        case.open()
        case.wait("errback")
        pids = {start["name"]: start["pid"] for start in case.events("start")}
        os.kill(pids["s"], signal.SIGKILL)
        case.open("wake")  # Or the worker would stand still in its place.
        lasting.seen(result, lambda run: case.states(run).get("s") == "succeeded")
        assert len(case.events("errback")) == 1
        if teller_dies:
            os.kill(pids["X"], signal.SIGKILL)
        else:
            case.open("told")
        assert lasting.ended(result).state == "failed"
    # A call that was cut off is made again.
    assert len(case.events("errback")) == 1 + teller_dies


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


@pytest.mark.expects_log("stopped: access revoked")
def test_a_member_that_dies_as_it_stops_has_stopped(lasting):
    """Its stored result proves that, or else its report to the chord."""
    settings = {"lab_mishap": "lose_a_process_before_closing", "worker_lost_wait": 0.1}
    kinds, cases = list(product([True, False], repeat=2)), []
    with lasting.worker(concurrency=4, settings=settings, args=["-Q", "stopping"]):
        for last, unstored in kinds:
            cases.append(case := lasting.case())
            task = "silent" if unstored else "step"
            member = case.step("X", "stop", task=task, gate="stop").set(queue="stopping")
            header = [member, case.step("s", gate="go")]
            chord(header, case.step("b")).on_error(case.errback()).delay()
            if last:
                case.open()
                case.wait("after_return")
            case.open("stop")
        for case in cases:
            lasting.seen(case.id("X"), lambda run: {"lost", "stopped"} & run.counts.keys())
            case.open()
        ends = [(lasting.ended(case.id("X")).state, len(case.events("errback"))) for case in cases]
    assert ends == [("stopped", 0)] * 4


@pytest.mark.expects_log("is unreachable")
def test_a_member_that_succeeded_and_died_in_an_outage_is_not_lost(servers):
    journal = Redis(persistent=True)
    with journal, Lab(*servers("redis"), failwell_backend=journal.url) as lab:
        settings = {"lab_mishap": "lose_a_process_as_the_servers_go", "worker_lost_wait": 0.1}
        victim = lab.worker(concurrency=1, settings=settings, args=VICTIM)
        case = lab.case()
        header = [case.step("X", gate="go").set(queue="victim"), case.step("s")]
        result = chord(header, case.step("b")).on_error(case.errback()).delay()
        case.wait_started("X")
        journal.stop()
        case.open()
        wait_for(lambda: "A worker will pass that on" in victim.log())
        (lab.folder / "back").touch()
        journal.start()
        lab.worker(pool="threads", args=["-Q", "celery"])
        run = lab.ended(result)
        assert (run.state, case.events("errback")) == ("succeeded", [])
        assert result.get(timeout=30) == "b([X(), s()])"


def test_a_failure_stored_by_a_dead_worker_does_not_end_a_step_that_will_be_redelivered(lasting):
    case, context = lasting.case(), lasting.app.failwell_context
    with lasting.worker(pool="solo", settings={"lab_die": "before closing"}, args=["-Q", "late"]):
        result = case.step("X", "exception", task="late").set(queue="late").delay()
        run = lasting.seen(result, lambda run: True).id

        def given_back():
            record = context.store.load(run)
            states = {attempt.state for attempt in record.attempts.values()}
            return states & {"requeued", "failed"} and record

        record = wait_for(given_back)
    assert record.open
    assert not sweeper._look_for_results(context, context.store, record)
    # Unless the message turns out to be gone.
    gone = {key: [state.pack(), "message_gone"] for key, state in record.step_states.items()}
    record.fields[records.STALLED] = records.dump({"steps": gone})
    assert sweeper._look_for_results(context, context.store, record)
    assert lasting.ended(result).state == "failed"
