"""``cancel``."""

import sys

import pytest
import redis
from celery import chord, group
from celery.exceptions import TaskRevokedError

import failwell
from failwell import points
from failwell.context import AppContext
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import UNLOCK
from failwell.core.records import SWEEP
from failwell.engine.stalls import halting
from failwell.maintenance import rescuer
from failwell.store.interface import Close, Orphan
from lab import Lab
from support import Redis, wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def lab(request, servers):
    with Lab(*servers(request.param)) as lab:
        lab.main = lab.worker(concurrency=4, args=["-Q", "celery"])
        yield lab


def send(case, workflow):
    return failwell.on_end(workflow.on_error(case.errback()), case.task("ended")).delay()


def check_cancelled(case, result, ran):
    with pytest.raises(TaskRevokedError):
        case.app.AsyncResult(result.id).get(timeout=30)
    assert case.lab.ended(result).state == "cancelled"
    [ended] = case.wait("ended")
    assert (ended["summary"]["state"], case.events("errback")) == ("cancelled", [])
    assert case.names("done") == sorted(ran)


def test_a_running_step_finishes_and_no_other_starts(lab):
    case = lab.case()
    result = send(case, case.step("a", gate="go") | case.step("b") | case.step("c"))
    case.wait_started("a")
    assert lab.cancel(case.id("b")) is True
    with pytest.raises(failwell.Cancelled):
        case.result("c").get(timeout=30)
    case.open()
    check_cancelled(case, result, "a")
    assert case.states(lab.report(result)) == {"a": "succeeded", "b": "cancelled", "c": "skipped"}
    assert lab.cancel(result) is False
    assert lab.resume(result).get(timeout=30) == "c(b(a()))"


@pytest.mark.parametrize("terminate", [False, True])
def test_a_chord_is_cancelled_without_its_errback_and_resumes(lab, terminate):
    case = lab.case()
    header = [case.step("a", gate="go") | case.step("b"), case.step("s")]
    result = send(case, chord(header, case.step("c")))
    # A claimed step is reported as running, but a cancel can still keep its body from starting.
    case.wait_started("a")
    now = {"a": "running", "b": "pending", "s": "succeeded", "c": "pending"}
    lab.seen(result, lambda run: case.states(run) == now)
    wait_for(lambda: case.id("a") in str(lab.app.control.inspect(limit=1).active()))
    lab.cancel(result, terminate=terminate)
    if not terminate:
        case.open()
    check_cancelled(case, result, "s" if terminate else "as")
    case.open()
    assert lab.resume(result, rerun_lost=terminate).get(timeout=30) == "c([b(a()), s()])"


@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_run_that_is_still_queued_never_starts(lab, shape):
    case = lab.case()
    first = case.step("a").set(queue=case.name)
    workflow = first | case.step("b") if shape == "chain" else chord([first], case.step("b"))
    result = send(case, workflow)
    lab.cancel(result.id)
    lab.app.control.add_consumer(case.name)
    check_cancelled(case, result, "")
    assert lab.resume(result).get(timeout=30) in ("b(a())", "b([a()])")


def test_a_queued_group_is_cancelled_by_its_id(lab):
    case = lab.case()
    result = group(case.steps("ab")).apply_async(queue=case.name)
    lab.cancel(result.id)
    with pytest.raises(failwell.Cancelled):
        result.get(timeout=30)
    lab.app.control.add_consumer(case.name)
    assert (lab.ended(result).counts, case.names("start")) == ({"cancelled": 2}, [])


@pytest.mark.parametrize("waits_for", ["eta", "retry"])
def test_a_step_that_waits_ends_at_once(lab, waits_for):
    case = lab.case()
    first = (
        case.step("a").set(countdown=3600) if waits_for == "eta" else case.step("a", "slow_retry")
    )
    result = send(case, first | case.step("b"))
    lab.seen(result, lambda run: run.steps[0].state == "pending")
    lab.cancel(result)
    check_cancelled(case, result, "")
    lab.resume(result)
    # It keeps an ETA that is still ahead.
    scheduled = lab.app.control.inspect(limit=1).scheduled
    wait_for(lambda: str(scheduled()).count(f"'id': '{case.id('a')}'") == 2)
    assert case.names("done") == []


def test_an_unsaved_message_that_comes_in_the_middle_of_a_cancel_is_kept(lab):
    case, stranger, control = lab.case(), lab.new_app(), lab.app.control
    step = case.step("a").set(queue="meanwhile")
    stranger.tasks.unregister(step.task)  # So it may not save the arguments.
    failwell.start(stranger.signature(dict(step)))

    def let_the_worker_meet_it():
        points.disarm("before closing")
        control.add_consumer("meanwhile", reply=True, limit=1)
        dropped = f"[{case.id('a')}] is dropped"
        active = control.inspect(limit=1).active
        wait_for(lambda: dropped in lab.main.log() or case.id("a") in str(active()))

    points.arm("before closing", let_the_worker_meet_it)
    lab.cancel(case.id("a"))
    lab.seen(case.id("a"), lambda run: run.state == "cancelled" and run.cause.arguments)
    assert case.names("start") == []
    assert lab.resume(case.id("a")).get(timeout=30) == "a()"


@pytest.mark.expects_log("is unreachable")
def test_a_cancelled_copy_that_wins_its_join_unrecorded_sends_the_resumed_body(servers):
    with Lab(*servers("redis")) as lab, Redis() as away:
        away.stop()
        lab.worker(args=["-Q", "celery"])
        case, broker = lab.case(), redis.Redis.from_url(lab.settings["broker_url"])
        result = failwell.start(
            chord([case.step("a"), case.step("b").set(queue="waits")], case.step("c"))
        )
        lab.seen(result, lambda run: case.states(run)["a"] == "succeeded")
        broker.rename("waits", "stale")
        lab.cancel(result)
        assert lab.ended(result).state == "cancelled"
        resumed = lab.resume(result)
        lab.worker(settings={"failwell_backend": away.url}, args=["-Q", "stale"])
        assert resumed.get(timeout=30) == "c([a(), b()])"
        assert case.names("start") == ["a", "b", "c"]


@pytest.mark.parametrize("body_sent", [False, True])
def test_a_poll_that_is_cancelled_in_a_run_with_gaps_resumes(servers, body_sent):
    with Lab(*servers("sqlite"), failwell_lease="1s") as lab:
        lab.worker(pool="solo", args=["-Q", "celery"])
        case, store = lab.case(), AppContext.of(lab.app).store
        # The poll goes to its body's queue, which nobody consumes yet.
        result = chord([case.step("a")], case.step("b").set(queue=case.name)).delay()
        run = lab.seen(result, lambda run: case.states(run).get("a") == "succeeded")
        # As the replay of an outage leaves it.
        late = AttemptRecord(id="late", task=UNLOCK, state="succeeded")
        store.close(Close(run.id, "late", 0, "spool", late.dump(), finish_by=SWEEP))
        assert store.load(run.id).finish_by == SWEEP
        if body_sent:
            [(_, poll)] = store.load(run.id).open_attempts()
            lab.app.backend.mark_as_done(poll.id, None)
        lab.cancel(result)
        assert lab.ended(result).state == "cancelled"
        if body_sent:
            with pytest.raises(failwell.CannotResume):
                lab.resume(result)
            return
        resumed = lab.resume(result)
        lab.app.control.add_consumer(case.name)
        assert resumed.get(timeout=30) == "b([a()])"
        assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["a", "b"])


def test_so_does_one_that_met_the_cancel_of_a_member_which_then_succeeded(servers):
    """As a member does that runs past a cancel in an outage."""
    with Lab(*servers("sqlite"), failwell_lease="1s") as lab:
        lab.worker(pool="solo", args=["-Q", "celery"])
        case, store, backend = lab.case(), AppContext.of(lab.app).store, lab.app.backend
        result = chord([case.step("a")], case.step("b").set(queue=case.name)).delay()
        run = lab.seen(result, lambda run: case.states(run).get("a") == "succeeded")
        late = AttemptRecord(id="late", task=UNLOCK, state="succeeded")
        store.close(Close(run.id, "late", 0, "spool", late.dump(), finish_by=SWEEP))
        backend.forget(case.id("a"))
        backend.store_result(case.id("a"), failwell.Cancelled("cancelled"), "REVOKED")
        lab.app.control.add_consumer(case.name)
        wait_for(lambda: any(one.state == "broken" for one in store.load(run.id).attempts.values()))
        backend.store_result(case.id("a"), "a()", "SUCCESS")
        lab.cancel(result)
        assert lab.ended(result).state == "cancelled"
        assert lab.resume(result).get(timeout=30) == "b([a()])"
        assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["a", "b"])


def test_a_slow_sweep_of_a_cancelled_run_spares_the_poll_of_its_resume(servers):
    with Lab(*servers("sqlite")) as lab:
        lab.worker(pool="solo", args=["-Q", "celery"])
        case, context = lab.case(), AppContext.of(lab.app)
        # The poll goes to its body's queue, which nobody consumes yet.
        result = chord([case.step("a")], case.step("b").set(queue=case.name)).delay()
        run = lab.seen(result, lambda run: case.states(run).get("a") == "succeeded")
        as_the_sweep_read_it = halting.halt(context, context.store.load(run.id))
        assert lab.ended(result).state == "cancelled"
        resumed = lab.resume(result)

        halting.carry_on(context, as_the_sweep_read_it)

        assert lab.report(result).state == "running"
        lab.app.control.add_consumer(case.name)
        assert resumed.get(timeout=30) == "b([a()])"
        assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["a", "b"])


@pytest.mark.expects_log("is unreachable")
@pytest.mark.parametrize("canceller", ["dies", "has just met an outage"])
def test_a_step_that_never_started_is_cancelled_and_not_lost(servers, canceller):
    with Lab(*servers("redis")) as lab:
        case, context = lab.case(), AppContext.of(lab.app)
        result = failwell.start(case.step("a") | case.step("b"), key="key", app=lab.app)
        run = lab.report(result).id
        if canceller == "dies":
            points.arm("before closing", lambda: points.disarm("before closing") or sys.exit())
            with pytest.raises(SystemExit):
                lab.cancel(result)
            record = context.store.load(run)
            [(state, step)] = record.open_attempts()
            rescuer.rescue(context, record, Orphan(run, step.step_key, state.owner))
        else:
            context.journal._went_down(failwell.JournalUnavailable("away"))
            lab.cancel(result)
        assert case.states(lab.report(result)) == {"a": "cancelled", "b": "skipped"}


@pytest.mark.expects_log("is lost")
def test_a_step_whose_start_the_journal_missed_is_lost_and_not_cancelled(servers):
    with Lab(*servers("redis")) as lab:
        case, context = lab.case(), AppContext.of(lab.app)
        result = failwell.start(case.step("a") | case.step("b"), key="key", app=lab.app)
        run = lab.report(result).id
        [(_, step)] = context.store.load(run).open_attempts()
        assert context.store.begin_ending(run, step.step_key, 0, "dead.1", context.lease).granted
        lab.cancel(result)
        rescuer.rescue(context, context.store.load(run), Orphan(run, step.step_key, "dead.1"))
        assert case.states(lab.report(result))["a"] == "lost"
