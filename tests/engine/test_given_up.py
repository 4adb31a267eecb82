"""A step around a chord is given up between two of its writes, and the chord must agree.

The step stands still on a real worker. The test is its rescuer, so it chooses when that wakes.
"""

from dataclasses import replace

import pytest
from celery import chord, group
from celery.backends.redis import RedisBackend
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from failwell import points
from failwell.adapters import compat
from failwell.adapters.brokers.republishing import republish
from failwell.adapters.results import results_in
from failwell.core import outcome
from failwell.engine.step import admission, orphans, passing
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from lab import Lab
from support import wait_for

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log("is lost", "Chord .* raised", "stopped: access revoked"),
]

by_script = pytest.mark.skipif(not compat.REDIS_COUNTS_BY_SCRIPT, reason="needs Celery 5.7")


def serve(urls, **settings):
    with Lab(*urls, failwell_lease="60s", **settings) as lab:
        lab.main = lab.worker(
            pool="threads", concurrency=30, settings={"lab_mishap": "stand_still_where_asked"}
        )
        yield lab


@pytest.fixture(scope="module")
def ordered(servers):
    yield from serve(servers("redis"))


@pytest.fixture(scope="module")
def unordered(servers):
    options = {"result_chord_ordered": False}
    yield from serve(servers("redis"), result_backend_transport_options=options)


@pytest.fixture(scope="module")
def polling(servers):
    yield from serve(servers("sqlite"))


@pytest.fixture
def case(request):
    return request.getfixturevalue(getattr(request, "param", "ordered")).case()


def on(*labs):
    return pytest.mark.parametrize("case", labs, indirect=True)


def send(case, header):
    chord(header, case.step("b")).on_error(case.errback()).delay()
    case.wait("still")


def has_closed(case, *names):
    def closed(run):
        return all(case.states(run).get(one) in ("succeeded", "failed") for one in names)

    case.lab.seen(case.id("X"), closed)


def revived(case, name="X"):
    context = case.app.failwell_context
    run = context.store.load(case.lab.report(case.id("X")).id)
    own = (one for one in run.attempts.values() if one.id == case.id(name))
    [step_key] = {one.step_key for one in own if not one.depth}
    return orphans.revive(context, run, step_key), run


def give_up(case):
    orphans.rescue(*revived(case))


def wake(case):
    case.open("wake")
    wait_for(lambda: "X" in case.names("after_return"), what="the end of X")


def ending(case):
    """The run's state, the errbacks' causes, and how often the body ran."""
    state = case.lab.ended(case.id("X"), timeout=10).state
    causes = [call["cause"] or call["type"] for call in case.events("errback")]
    return state, causes, case.names("start").count("b")


SUCCEEDED, LOST = ("succeeded", [], 1), ("failed", ["WorkerLostError"], 0)


def resumed(case):
    case.mend()
    return case.lab.resume(case.id("X"), rerun_lost=True).get(timeout=10)


@pytest.mark.parametrize("task", ["step", "silent"])
def test_a_member_that_is_counted_just_as_it_is_fenced_has_succeeded(case, task, request):
    send(case, [case.step("s"), case.step("X", task=task, still="before storing")])
    has_closed(case, "s")
    points.arm("after taking over", lambda: (wake(case), case.wait_started("b")))
    request.addfinalizer(lambda: points.disarm("after taking over"))
    give_up(case)
    assert ending(case) == SUCCEEDED


@by_script
@on("ordered", "unordered")
def test_a_member_that_wakes_once_its_loss_is_decided_is_not_counted(case, monkeypatch):
    send(case, [case.step("s"), case.step("X", still="before storing")])
    has_closed(case, "s")
    real = passing.pass_on
    monkeypatch.setattr(passing, "pass_on", lambda *args: (wake(case), real(*args)))
    give_up(case)
    assert ending(case) == LOST
    assert resumed(case) == "b([s(), X()])"


@by_script
def test_a_header_with_a_group_does_not_join_what_a_lost_member_stored_late(case):
    inner = case.step("s", gate="go") | group(case.steps("tu"))
    send(case, [case.step("X", still="before storing"), inner])
    give_up(case)
    wake(case)
    case.open()
    assert ending(case) == LOST
    assert resumed(case) == "b([X(), [t(s()), u(s())]])"


def test_a_member_that_stood_still_for_long_asks_before_it_reports(case, monkeypatch):
    """Before Celery 5.7, it would be counted beside its loss."""
    send(case, [case.step("X", still="before storing"), case.step("s", gate="go")])
    attempt, _ = revived(case)
    give_up(case)
    monkeypatch.setattr(Attempt, "may_have_stood_still", True)
    reports = []
    monkeypatch.setattr(RedisBackend, "on_chord_part_return", lambda *args: reports.append(args))
    passing.tell_chord(attempt, "late")
    case.open()
    assert (reports, ending(case)) == ([], LOST)


@pytest.mark.parametrize("joined", [False, True])
def test_a_counted_success_with_no_result_is_no_loss(case, joined):
    member = case.step("X", task="silent", still="before closing")
    send(case, [member, case.step("s", gate="go")])
    if joined:
        case.open()
        has_closed(case, "b")
    give_up(case)
    case.open()
    assert ending(case) == SUCCEEDED
    assert case.result("b").get(timeout=10) == "b([X(), s()])"


@on("ordered", "polling")
def test_a_time_limit_that_waited_out_an_outage_does_not_fail_a_success(case):
    send(case, [case.step("X", still="before closing"), case.step("s")])
    has_closed(case, "b")
    orphans.conclude_deferred(*revived(case), outcome.failed(TimeLimitExceeded(1)))
    assert ending(case) == SUCCEEDED


def just_after_an_outage(attempt, run, loss):
    attempt.journal._pause()
    orphans.interrupt(attempt, loss)


def fenced_in_an_outage(attempt, run, loss):
    assert orphans.take(attempt, attempt.owner)
    orphans.conclude_deferred(attempt, attempt.load_run(), loss)


@on("ordered", "polling")
@pytest.mark.parametrize("end", [just_after_an_outage, fenced_in_an_outage])
def test_an_outage_does_not_hide_that_a_dead_steps_successor_has_run(case, end):
    workflow = case.step("X", still="after sending b") | case.step("b")
    workflow.on_error(case.errback()).delay()
    has_closed(case, "b")
    end(*revived(case), outcome.lost(WorkerLostError()))
    assert ending(case) == SUCCEEDED


@pytest.mark.expects_log("finished late")
@on("ordered", "polling")
def test_the_result_of_an_attempt_that_was_given_up_does_not_vouch_for_the_next(case):
    """What that one sent is refused, so the run would stall with nothing to send again."""
    (case.step("X", gate="go") | case.step("b")).delay()
    case.wait_started("X")
    give_up(case)
    case.lab.resume(case.id("X"), rerun_lost=True)
    case.wait("start", 2)
    case.app.backend.store_result(case.id("X"), "X()", "SUCCESS")  # As the first does unheard.
    give_up(case)
    assert case.states(case.lab.report(case.id("X")))["X"] == "lost"
    case.open()
    wait_for(lambda: case.lab.main.log().count(f"{case.id('X')}] finished late") == 2)
    assert resumed(case) == "b(X())"


@on("ordered", "unordered")
def test_a_loss_takes_the_place_of_a_members_first_report(case):
    send(case, [case.step("X", "exception", still="before closing"), case.step("s", gate="go")])
    give_up(case)
    assert case.events("errback") == [], "it was counted twice"
    case.open()
    assert ending(case) == LOST


@on("ordered", "unordered")
def test_a_redelivery_that_succeeds_takes_the_place_of_a_failure(case):
    member = case.step("X", "exception", task="late", still="before closing")
    send(case, [member, case.step("s", gate="go")])
    attempt, _ = revived(case)
    give_up(case)
    case.mend()
    with case.app.producer_or_acquire() as producer:
        republish(case.app, producer, attempt.delivery.message, attempt.delivery.ticket, "lab")
    case.wait("still", 2)
    case.open()
    has_closed(case, "s")
    wake(case)
    assert ending(case) == SUCCEEDED


@on("ordered", "polling")
@pytest.mark.parametrize("chained", [False, True])
def test_a_stop_that_only_the_chord_has_heard_of_is_no_loss(case, chained):
    member = case.step("X", "stop", task="silent", still="before closing")
    send(case, [member | case.step("t") if chained else member, case.step("s", gate="go")])
    case.open()
    has_closed(case, "s")
    give_up(case)
    assert ending(case) == ("stopped", [], 0)


@on("ordered", "polling")
def test_a_step_that_had_sent_its_whole_group_is_not_lost(case):
    inner = case.step("X", still="after sending u") | group(case.steps("tu"))
    send(case, [inner, case.step("s")])
    has_closed(case, "b")
    give_up(case)
    assert ending(case) == SUCCEEDED


@on("ordered", "polling")
def test_a_half_sent_chord_calls_one_errback_and_starts_no_more_members(case):
    header = [case.step("t"), case.step("u", due="given up").set(countdown=3), case.step("v")]
    first = case.step("X", still="after sending u")
    (first | chord(header, case.step("b"))).on_error(case.errback()).delay()
    has_closed(case, "t")
    wait_for(lambda: any(one.id == case.id("u") for one in revived(case)[1].attempts.values()))
    if not results_in(case.app.backend).counts_chords:  # Until its poll is under way.
        wait_for(lambda: any(one.attempt_number for one in revived(case)[1].step_states.values()))
    give_up(case)
    case.open("given up")
    assert ending(case) == LOST
    assert case.states(case.lab.report(case.id("X")))["u"] == "skipped"
    # Its poll is resumed with it.
    case.lab.resume(case.id("X"), rerun_lost=True, arguments={case.id("X"): {"fault": "exception"}})
    assert ending(case) == ("failed", errbacks := ["WorkerLostError", "Boom"], 0)
    assert resumed(case) == "b([t(X()), u(X()), v(X())])"
    assert (ending(case), case.names("start")) == (("succeeded", errbacks, 1), [*"XXXbtuv"])


def test_a_step_that_had_sent_part_of_a_header_resumes(case):
    inner = case.step("X", still="after sending t") | group(case.steps("tu"))
    send(case, [inner, case.step("s")])
    has_closed(case, "s", "t")
    give_up(case)
    assert ending(case) == LOST
    assert resumed(case) == "b([[t(X()), u(X())], s()])"


@on("ordered", "unordered", "polling")
def test_a_chord_that_was_sent_in_part_resumes_though_a_member_has_failed(case):
    join = chord([case.step("t", "exception"), case.step("u")], case.step("b"))
    (case.step("X", still="after sending t") | join).on_error(case.errback()).delay()
    has_closed(case, "t")
    give_up(case)
    state, errbacks, bodies = ending(case)
    assert (state, errbacks[:1], bodies) == LOST
    assert resumed(case) in ("b([t(X()), u(X())])", "b([u(X()), t(X())])")
    assert ending(case) == ("succeeded", errbacks, 1)


@by_script
def test_a_replacement_that_starts_just_before_the_fence_is_counted(case):
    by = case.task("step", name="r", gate="go")
    member = case.task("replace", name="X", by=by, still="after sending X")
    send(case, [member.set(task_id=case.id("X")), case.step("s")])
    case.wait_started("r")
    attempt, run = revived(case)
    [field] = [name for name, one in run.attempts.items() if one.depth]
    read_earlier = replace(run, fields={k: v for k, v in run.fields.items() if k != field})
    orphans.rescue(attempt, read_earlier)
    case.open()
    assert ending(case) == SUCCEEDED


def test_a_second_copy_of_a_body_is_not_claimed_again(case):
    """That claim would be taken as granted if the journal did not answer it."""
    chord(case.steps("Xs"), case.step("b", gate="go")).delay()
    case.wait_started("b")
    body, _ = revived(case, "b")
    stands = admission.join_stands(body)
    case.open()
    assert (stands, ending(case)) == (False, SUCCEEDED)


def test_a_step_that_is_slow_to_fail_a_wide_chord_does_not_read_its_run_for_each_member(
    case, monkeypatch
):
    wide = group(case.steps(f"m{number}" for number in range(40)))
    chord([case.step("X", gate="go") | wide, case.step("s")], case.step("b")).delay()
    case.wait_started("X")
    attempt, _ = revived(case)
    monkeypatch.setattr(Attempt, "may_have_stood_still", True)
    loads, real = [], attempt.load_run
    monkeypatch.setattr(attempt, "load_run", lambda: loads.append(1) or real())
    conclude(attempt, outcome.failed(ValueError("it broke")))
    assert case.result("m39").state == "FAILURE"
    assert len(loads) < 20


def test_a_rescuer_that_wakes_after_another_has_taken_over_calls_no_errback(case):
    case.step("X", gate="go").on_error(case.errback()).delay()
    case.wait_started("X")
    frozen, _ = revived(case)
    assert orphans.take(frozen, frozen.owner)
    give_up(case)
    frozen._confirmed -= 60

    conclude(frozen, outcome.lost(WorkerLostError("it died")))

    assert ending(case) == LOST
