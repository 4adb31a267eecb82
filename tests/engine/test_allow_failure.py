"""``allow_failure``."""

import pytest
from celery import chord, group

from failwell import allow_failure
from lab import Lab

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def lab(request, servers):
    with Lab(*servers(request.param)) as lab:
        lab.worker(concurrency=4)
        yield lab


def run_to_end(case, workflow):
    result = workflow.on_error(case.errback()).delay()
    value = result.get(timeout=60, interval=0.05)
    run = case.lab.ended(result)
    assert case.events("errback") == []
    return value, run


@pytest.mark.expects_log("stopped: access revoked", r"is lost: \S+ died")
@pytest.mark.parametrize(
    ("fault", "task", "options", "step_state", "run_state"),
    [
        ("retries", "step", {}, "failed", "partial"),
        ("stop", "step", {}, "stopped", "succeeded"),
        ("kill_child", "step", {}, "lost", "partial"),
        ("hang", "step", {"time_limit": 1}, "failed", "partial"),
        ("unserialisable", "step", {}, "failed", "partial"),
        (None, "unknown", {}, "failed", "partial"),
    ],
)
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_the_default_stands_in(lab, shape, fault, task, options, step_state, run_state):
    case = lab.case()
    risky = allow_failure(case.step("X", fault, task).set(**options), default="none")
    if shape == "chain":
        workflow, expected = case.step("a") | risky | case.step("b"), "b(none)"
    else:
        workflow, expected = chord([case.step("a"), risky], case.step("b")), "b([a(), none])"
    value, run = run_to_end(case, workflow)
    assert (value, run.state) == (expected, run_state)
    assert case.states(run) == {"a": "succeeded", "X": step_state, "b": "succeeded"}
    assert run.steps[1].allowed
    assert run.steps[1].error is not None


def test_a_redelivery_does_not_succeed_once_the_default_has_gone_on(lab):
    case, dying = lab.case(), {"lab_mishap": "lose_one_process_after_publishing"}
    with lab.worker(concurrency=1, settings=dying, args=["-Q", case.name]):
        late = case.step("X", "first_time", "late").set(queue=case.name)
        value, run = run_to_end(case, allow_failure(late, default="none") | case.step("b"))
    assert (value, run.state, case.names("start")) == ("b(none)", "partial", ["X", "b"])
    assert (run.steps[0].state, run.steps[0].error.type) == ("failed", "Boom")


def test_a_chain_in_a_chords_header_counts_as_one_step(lab):
    case = lab.case()
    skipped = case.step("b").set(immutable=True)
    bad = allow_failure(case.step("a") | case.step("X", "exception") | skipped, default=0)
    good = allow_failure(case.step("s") | case.step("t"), default=0)
    value, run = run_to_end(case, chord([bad, good], case.step("c")))
    assert (value, run.state, case.states(run)["b"]) == ("c([0, t(s())])", "partial", "skipped")
    assert case.names("start") == ["X", "a", "c", "s", "t"]


def test_a_chord_counts_as_one_step(lab):
    case = lab.case()
    header = [case.step("X", "exception"), case.step("s").set(countdown=0.3)]
    risky = allow_failure(chord(header, case.step("b")), default="none")
    value, _ = run_to_end(case, risky | case.step("c"))
    assert (value, case.names("start")) == ("c(none)", ["X", "c", "s"])


def test_each_member_of_a_group_may_fail_on_its_own(lab):
    case = lab.case()
    members = group(case.step("X", "exception"), case.step("s"))
    assert run_to_end(case, allow_failure(members))[0] == [None, "s()"]
    assert "failwell_allow" not in str(dict(members.tasks[0]))


@pytest.mark.parametrize("by", ["chain", "group"])
def test_a_replacement_inherits_the_leave_to_fail(lab, by):
    case = lab.case()
    steps = [case.task("step", name="X", fault="exception"), case.task("step", name="s")]
    replacement = steps[0] | steps[1] if by == "chain" else group(steps)
    risky = allow_failure(case.task("replace", name="r", by=replacement), default="none")
    value, run = run_to_end(case, risky | case.step("b"))
    assert (value, run.state) == ("b(none)", "partial")


def test_a_later_failure_is_not_allowed_and_resumes(lab):
    case = lab.case()
    result = (allow_failure(case.step("X", "exception"), 0) | case.step("Y", "exception")).delay()
    assert lab.ended(result).state == "failed"
    case.mend()
    assert lab.resume(result).get(timeout=30) == "Y(0)"
    assert (lab.ended(result).state, case.names("done")) == ("partial", ["Y"])
