"""Direct calls, ``.apply()`` and eager mode."""

import pytest
from celery import chord, group

import failwell
from lab import Boom, Lab, QuotaError


@pytest.fixture
def lab():
    with Lab("memory://localhost", "cache+memory://", task_always_eager=True) as lab:
        yield lab


def stop_lines(caplog):
    return [record for record in caplog.records if "stopped" in record.getMessage()]


def test_a_failure_runs_the_errback_and_comes_out_of_the_chain_call(lab):
    case = lab.case()
    with pytest.raises(Boom):
        (case.step("a") | case.step("X", "exception") | case.step("b")).on_error(case.errback())()
    assert (case.names("start"), len(case.events("errback"))) == (["X", "a"], 1)


@pytest.mark.parametrize("propagates", [False, True])
@pytest.mark.parametrize("fault", ["stop", "declared"])
@pytest.mark.parametrize("shape", ["alone", "chain", "group", "chord"])
def test_a_stop_waits_in_the_result(lab, caplog, shape, fault, propagates):
    lab.app.conf.task_eager_propagates = propagates
    case = lab.case()
    step = case.step("X", fault, "eager_to_retry")
    workflow = {
        "alone": lambda: step,
        "chain": lambda: step | case.step("b") | case.step("c"),
        "group": lambda: group([step]),
        "chord": lambda: chord([step], case.step("b")),
    }[shape]()
    with caplog.at_level("INFO"):
        result = workflow.on_error(case.errback()).delay()
    with pytest.raises(failwell.Stopped):
        result.get()
    assert (case.names("start"), case.events("errback")) == (["X"], [])
    assert len(caplog.records) == len(stop_lines(caplog)) == 1
    assert [entry["status"] for entry in case.events("after_return")] == ["REVOKED"]


def test_apply_gives_failures_as_themselves(lab):
    case = lab.case()
    assert isinstance(case.step("X", "quota").apply().result, QuotaError)
    assert case.step("X", "exit").apply().result.code == "config file missing"


def test_a_direct_call_raises_stopped_and_lets_an_exit_by(lab, caplog):
    case = lab.case()
    with pytest.raises(failwell.Stopped, match="access revoked"):
        case.step("X", "stop")()
    assert len(stop_lines(caplog)) == 1
    with pytest.raises(failwell.Stopped):
        case.task("call", name="X", fault="declared")()
    assert len(stop_lines(caplog)) == 2
    with pytest.raises(SystemExit):
        case.step("X", "exit")()


def test_allow_failure_and_on_end_work(lab):
    case = lab.case()
    risky = failwell.allow_failure(case.step("X", "exception") | case.step("b"), "nothing")
    result = failwell.on_end(risky | case.step("c"), case.task("ended")).delay()
    assert (result.get(), case.names("start")) == ("c(nothing)", ["X", "c"])
    [ended] = case.events("ended")
    assert (ended["summary"]["state"], ended["summary"]["cause"]["type"]) == ("partial", "Boom")


def test_a_reason_stays_on_one_line(lab, caplog):
    @lab.app.task(shared=False)
    def noisy(password):
        raise failwell.Stop(f"two\nlines \x1b[31m {password}", level=" Error ")

    noisy.delay("hunter22")
    [record] = caplog.records
    assert record.levelname == "ERROR"
    assert "two\\nlines \\x1b[31m ***" in record.getMessage()
