"""Clean stops, on every pool."""

import pytest
from celery import group

import failwell
from lab import Lab
from lab.versions import needs_celery
from support import wait_for

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log("stopped: access revoked", "stopped: AccessRevoked: by the user"),
]


@pytest.fixture(scope="module", params=["prefork", "threads", "solo", "gevent"])
def lab(request, servers):
    with Lab(*servers("redis")) as lab:
        lab.pool, lab.main = request.param, lab.worker(pool=request.param)
        yield lab


def lines_about(lab, step_id):
    lines = lab.main.log().splitlines()
    return [line for line in lines if step_id in line and not line.endswith("received")]


def settled(lab, result):
    """The run's report, once the worker has had its say."""
    run = lab.ended(result)
    lab.case().step("probe").delay().get(timeout=30)
    return run


def test_celery_logs_an_exception_of_the_users_that_is_called_halt(lab):
    result = lab.case().step("X", "halt").delay()
    settled(lab, result)
    wait_for(lambda: "raised unexpected: Halt(" in "".join(lines_about(lab, result.id)))


@pytest.mark.parametrize(
    ("fault", "level", "reason", "where"),
    [
        ("stop", "WARNING", "access revoked", "in give_up"),
        ("quiet_stop", "INFO", "nothing to do", "in throw"),
        ("declared", "WARNING", "AccessRevoked: by the user", "in throw"),
    ],
)
@pytest.mark.parametrize("task", ["step", "eager_to_retry", "shared", "class_based"])
def test_a_stop_costs_one_line_and_ends_the_chain(lab, task, fault, level, reason, where):
    case = lab.case()
    workflow = case.step("a") | case.step("X", fault, task) | case.step("b")
    result = workflow.on_error(case.errback()).delay()
    with pytest.raises(failwell.Stopped) as caught:
        lab.new_app().AsyncResult(result.id).get(timeout=30)
    assert caught.value.reason == reason
    assert settled(lab, result).state == "stopped"
    [line] = lines_about(lab, case.id("X"))
    for part in (level, f"lab.{task}[{case.id('X')}]", reason, "tasks.py:", where):
        assert part in line
    assert (case.names("start"), case.events("errback")) == (["X", "a"], [])


def test_a_stop_in_a_group_or_chord_logs_no_traceback(lab):
    tracebacks = lab.main.log().count("Traceback")
    for joined in (False, True):
        case = lab.case()
        members = group(case.step("s"), case.step("X", "stop"))
        result = (members | case.step("b") if joined else members).on_error(case.errback()).delay()
        with pytest.raises(failwell.Stopped):
            result.get(timeout=30)
        assert settled(lab, result).state == "stopped"
        assert (case.names("done"), case.events("errback")) == (["s"], [])
    assert lab.main.log().count("Traceback") == tracebacks


def test_after_return_runs_after_a_stop_and_on_failure_does_not(lab):
    case = lab.case()
    case.step("X", "stop").delay()
    assert [entry["status"] for entry in case.wait("after_return")] == ["REVOKED"]
    assert case.events("on_failure") == []


def test_a_task_called_as_a_function_stops_its_caller(lab):
    case = lab.case()
    with pytest.raises(failwell.Stopped, match="AccessRevoked"):
        case.task("call", name="X", fault="declared").delay().get(timeout=30)


def test_a_stop_in_before_start_is_a_stop(lab):
    case = lab.case()
    result = case.step("X", task="class_based", refuse=True).delay()
    assert (lab.ended(result).state, case.names("start")) == ("stopped", [])


@pytest.mark.parametrize("fault", ["exit", "cancelled_error"])
def test_an_undeclared_exit_is_a_failure_and_kills_nothing(lab, fault):
    case = lab.case()
    processes = lab.processes(lab.main)
    result = case.step("X", fault).on_error(case.errback()).delay()
    with pytest.raises(failwell.TaskExited, match=r"config file missing|CancelledError"):
        result.get(timeout=30)
    settled(lab, result)
    assert case.wait("on_failure")[0]["name"] == "TaskExited"
    assert (len(case.events("errback")), lab.processes(lab.main)) == (1, processes)


@pytest.mark.parametrize("time_limit", [None, 60])
def test_whatever_a_task_raises_fails_it(lab, time_limit):
    errors = ["builtins:KeyboardInterrupt", "builtins:GeneratorExit", "builtins:BaseException"]
    errors += ["greenlet:GreenletExit", "gevent:Timeout", None]
    if lab.pool == "threads":  # Elsewhere it does shut down its process.
        errors.append("celery.exceptions:WorkerShutdown")
    processes = lab.processes(lab.main)
    for error in errors:
        case = lab.case()
        step = case.step("X", "raise" if error else "gevent_timeout", error=error)
        result = (step.set(time_limit=time_limit) | case.step("b")).on_error(case.errback()).delay()
        with pytest.raises(failwell.TaskExited):
            result.get(timeout=30)
        assert (lab.ended(result).state, len(case.events("errback"))) == ("failed", 1), error
    assert lab.processes(lab.main) == processes


@pytest.mark.expects_log(r"Errback lab.errback raised an exception \[Timeout")
def test_an_errback_that_times_out_keeps_nothing_from_ending(lab):
    case = lab.case()
    step = case.step("X", "exception").on_error(case.errback(fault="gevent_timeout"))
    assert lab.ended(step.on_error(case.errback(name="other")).delay()).cause.error.type == "Boom"
    assert case.names("errback") == ["errback", "other"]


def test_a_time_limit_and_a_terminate_are_still_the_pools(lab):
    if lab.pool in ("threads", "solo"):
        pytest.skip("This pool has neither.")
    case = lab.case()
    limited = case.step("limited", "hang").apply_async(time_limit=0.2)
    assert lab.ended(limited).cause.error.type == "TimeLimitExceeded"
    if lab.pool == "gevent":
        needs_celery((5, 5), "a terminate for gevent")
    result = case.step("X", "hang").on_error(case.errback()).delay()
    wait_for(lambda: result.id in str(lab.app.control.inspect(limit=1).active()))
    result.revoke(terminate=True)
    assert lab.ended(result).state == "cancelled"
    case.step("next").delay().get(timeout=30)
    assert "TaskExited" not in case.names("on_failure")


def test_the_old_wrapper_behaves_as_before(lab):
    case = lab.case()
    assert (case.task("wrapped") | case.step("b")).delay().get(timeout=30) == "b(None)"


@pytest.mark.expects_log("stopped: config file missing")
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_the_setting_replaces_the_wrapper_with_no_result_backend(servers, pool):
    with Lab(*servers("none"), failwell_stop_on=" SystemExit, builtins.EOFError") as lab:
        lab.main = lab.worker(pool=pool)
        case = lab.case()
        result = (case.step("X", "exit") | case.step("b")).on_error(case.errback()).delay()
        run = lab.ended(result)
        assert case.states(run) == {"X": "stopped", "b": "skipped"}
        [line] = wait_for(lambda: lines_about(lab, case.id("X")))
        assert "stopped: config file missing" in line
        assert (case.events("errback"), "Traceback" in lab.main.log()) == ([], False)


def test_ignored_results_stay_unwritten(lab):
    case = lab.case()
    result = (case.step("X", "stop", "silent") | case.step("b", task="silent")).delay()
    assert lab.ended(result).state == "stopped"
    assert (case.result("X").state, case.result("b").state) == ("PENDING", "PENDING")


def test_a_terminate_or_hard_limit_is_no_stop_even_if_exits_are(servers):
    with Lab(*servers("redis"), failwell_stop_on=["SystemExit"]) as lab:
        lab.worker()
        case = lab.case()
        limited = case.step("limited", "hang").set(time_limit=1).delay()
        terminated = case.step("terminated", "hang").delay()
        case.wait_started("terminated")
        wait_for(lambda: terminated.id in str(lab.app.control.inspect(limit=1).active()))
        terminated.revoke(terminate=True)
        assert lab.ended(limited).cause.error.type == "TimeLimitExceeded"
        assert lab.ended(terminated).state == "cancelled"
