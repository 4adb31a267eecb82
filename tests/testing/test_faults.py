"""The faults that a test can arrange."""

import pytest
from celery import group
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded, WorkerLostError

import failwell
from failwell.engine import results
from failwell.engine.step import orphans
from failwell.engine.step.attempt import Attempt

pytestmark = pytest.mark.worker


def states(worker, signatures):
    results = [signature.delay() for signature in signatures]
    worker.drain()
    return [failwell.report(result).steps[0].state for result in results]


@pytest.mark.expects_log(r"is lost: \S+ died")
@pytest.mark.parametrize(
    ("fault", "state"),
    [("fail", "failed"), ("time_out", "failed"), ("expire", "failed"), ("lose", "lost")],
)
@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"times": 2}, 2), ({"always": True}, 3)])
def test_a_fault_strikes_as_often_as_asked(shop, worker, fault, state, options, count):
    getattr(worker, fault)(shop.echo, **options)
    ended = states(worker, [shop.echo.s(number) for number in range(3)])
    assert ended == [state] * count + ["succeeded"] * (3 - count)
    assert shop.seen == list(range(count, 3))
    worker.mend(shop.echo)
    assert shop.echo.delay("mended").get() == "mended"


@pytest.mark.expects_log("is lost", "raised unexpected")
@pytest.mark.parametrize(("given_up", "error"), [(True, WorkerLostError), (False, ValueError)])
def test_a_process_that_stands_still_as_it_fails_adds_no_errback(
    shop, worker, monkeypatch, given_up, error
):
    def stand_still(*args):
        monkeypatch.undo()
        attempt, context = Attempt.current(), shop.app.failwell_context
        attempt._confirmed -= context.settings.lease
        if given_up:
            run = attempt.load_run()
            orphans.rescue(orphans.revive(context, run, attempt.delivery.ticket.step_key), run)
        return results.store(*args)

    monkeypatch.setattr(results, "store", stand_still)
    shop.crash.s().on_error(shop.errback.s()).delay()
    worker.drain()
    assert [type(one) for one in shop.seen] == [error]


def test_when_chooses_among_the_calls(shop, worker):
    worker.fail("echo", KeyError, when=lambda call: call.args == (1,))
    result = group(shop.echo.s(number) for number in range(3)).delay()
    assert [type(value) for value in result.get(propagate=False)] == [int, KeyError, int]


@pytest.mark.expects_log("stopped: KeyError: 'gone'")
def test_the_tasks_own_policies_meet_the_error(shop, worker):
    task = shop.task(lambda: "done", autoretry_for=(OSError,), stop_on=(KeyError,))
    worker.fail(task, OSError("down"), times=2)
    assert task.delay().get() == "done"
    assert [call.retries for call in worker.calls] == [0, 1, 2]
    worker.fail(task, KeyError("gone"))
    with pytest.raises(failwell.Stopped, match="gone"):
        task.delay().get()


@pytest.mark.parametrize(
    ("soft", "error"), [(True, SoftTimeLimitExceeded), (False, TimeLimitExceeded)]
)
def test_a_time_limit_calls_the_errback_once(shop, worker, soft, error):
    worker.time_out(shop.add, soft=soft)
    with pytest.raises(error):
        shop.add.s(1).on_error(shop.errback.s()).delay().get()
    assert [type(seen) for seen in shop.seen] == [error]


@pytest.mark.expects_log(r"is lost\. Its process died 3 times")
@pytest.mark.parametrize("process_only", [False, True])
def test_a_late_ack_brings_a_lost_task_back_but_not_for_ever(shop, worker, process_only):
    task = shop.task(lambda: "done", acks_late=True, reject_on_worker_lost=True)
    worker.lose(task, process_only=process_only)
    assert task.delay().get() == "done"
    assert len(worker.calls) == 2
    worker.lose(task, process_only=process_only, always=True)
    with pytest.raises(WorkerLostError, match="died 3 times"):
        task.delay().get()
    assert len(worker.calls) == 2 + 3


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_lost_worker_gives_back_what_it_held_for_later(shop, worker):
    later = shop.echo.apply_async(("later",), countdown=60)
    worker.lose(shop.add)
    assert states(worker, [shop.add.s(1)]) == ["lost"]
    assert (later.get(), shop.seen) == ("later", ["later"])


@pytest.mark.expects_log(r"is lost: \S+ died")
@pytest.mark.parametrize("strike", ["lose_now", "time_out_now"])
def test_a_loop_that_dies_half_way_resumes_from_there(shop, worker, strike):
    visited = []

    @shop.task
    def loop():
        for item in failwell.each("abcd", checkpoint=True):
            with item as letter:
                visited.append(letter)
                if visited == list("abc"):
                    getattr(worker, strike)()

    result = loop.delay()
    with pytest.raises(WorkerLostError if strike == "lose_now" else TimeLimitExceeded):
        result.get()
    failwell.resume(result, rerun_lost=True).get()
    assert visited == list("abccd")


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_task_cannot_outlive_its_worker_by_catching_everything(shop, worker):
    @shop.task
    def stubborn():
        try:
            worker.lose_now()
        except BaseException:
            return "survived"

    with pytest.raises(WorkerLostError):
        (stubborn.s() | shop.echo.s()).delay().get()
    assert shop.seen == []


def test_a_cancelled_step_is_no_call_and_uses_up_no_fault(shop, worker):
    worker.fail(shop.echo)
    failwell.cancel(shop.echo.delay("cancelled"))
    worker.drain()
    assert worker.ran == []
    assert states(worker, [shop.echo.s(1)]) == ["failed"]


@pytest.mark.parametrize(
    ("misuse", "error", "hint"),
    [
        (lambda shop, worker: worker.fail("ecko"), ValueError, "Did you mean 'echo'"),
        (lambda shop, worker: worker.lose(shop.echo.s(1)), TypeError, "a task or its name"),
        (lambda shop, worker: worker.fail("echo", "down"), TypeError, "must be an exception"),
        (lambda shop, worker: worker.expire("echo", times=0), ValueError, "always=True"),
        (lambda shop, worker: worker.expire("echo", when=(1,)), TypeError, "function of the call"),
        (lambda shop, worker: worker.lose_now(), RuntimeError, "No task is running"),
    ],
)
def test_misuse_names_the_fix(shop, worker, misuse, error, hint):
    with pytest.raises(error, match=hint):
        misuse(shop, worker)
