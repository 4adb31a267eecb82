"""``resume``, ``cancel`` and ``dismiss``."""

import signal
import time

import pytest
from celery import chain

from failwell.context import AppContext
from failwell.operate import bulk
from failwell.store.interface import Change
from support import Redis, wait_for

pytestmark = pytest.mark.worker


def resumes(desk, outage):
    return [desk.report(run).resumes for run in outage.runs]


def test_a_bulk_action_says_what_it_will_do_and_asks(desk):
    outage, other = desk.outage(3), desk.outage(1)
    outage.mend()
    words = ("resume", "--cause", outage.cause[:6])
    question = desk.type(*words, input="n\n", code=1).stderr
    assert f"resume 3 runs of cause {outage.cause} ({outage.name} in lab.upstream)" in question
    assert "--yes" in desk.type(*words, input="", code=1).stderr
    assert "Would resume 3 runs" in desk.type(*words, "--dry-run").stdout
    assert resumes(desk, outage) == [0, 0, 0]

    agreed = desk.type(*words, input="y\n", terminal=True)
    assert ": 3 succeeded, 0 failed again." in agreed.stdout
    assert "3/3" in agreed.stderr
    desk.wait_until_gone(outage.cause)
    assert outage.names("done") == [0, 1, 2]
    assert resumes(desk, other) == [0]


def test_it_goes_on_past_a_run_that_refuses(desk):
    outage = desk.outage(3)
    bad = outage.runs[1]
    desk.store.update(bad, Change(blobs=dict.fromkeys(desk.store.load(bad).blobs, b"junk")))
    outage.mend()
    expected = dict.fromkeys(outage.runs, "done") | {bad: "refused"}
    for option in ("--dry-run", "--yes"):
        outcomes = desk.json("resume", "--cause", outage.cause, option, code=1)
        assert {one["id"]: one["result"] for one in outcomes} == expected
    outage.wait("done", 2)
    again = desk.type("resume", *outage.runs, "--yes", code=1)
    assert "0 succeeded, 0 failed again, 1 refused, 2 had nothing to resume." in again.stdout
    assert f"Run {bad} cannot be resumed" in again.stderr


def test_a_wrong_id_among_several_changes_nothing(desk):
    outage = desk.outage(2)
    desk.type("resume", *outage.runs, "no-such-run", "--yes", code=3)
    assert f"resume --cause {outage.cause}" in desk.type("resume", outage.cause, code=2).stderr
    assert resumes(desk, outage) == [0, 0]


def test_the_start_of_a_causes_id_is_never_taken_for_a_run(desk):
    outage, case = desk.outage(1), desk.case()
    lookalike = desk.end(case.step("a", "exception").set(task_id=f"{outage.cause}-task"))
    assert "cause or run" in desk.type("dismiss", outage.cause[:8], code=3).stderr
    assert not desk.report(lookalike.id).dismissed
    assert desk.json("show", outage.cause)["id"] == outage.runs[0]


def test_it_can_be_interrupted_and_repeated(desk):
    outage = desk.outage(4, gate="go")
    outage.mend()
    with desk.start("resume", "--cause", outage.cause, "--yes", "--rate", "1/h") as command:
        outage.wait("start")
        command.signal(signal.SIGINT)
        wait_for(lambda: not command.alive(), what="the command to end")
        assert command.returncode == 130
        assert "Interrupted with 3 runs left" in command.log()
    again = desk.type("resume", "--cause", outage.cause, "-y", "--no-wait")
    assert "3 still running" in again.stdout
    outage.open()
    desk.wait_until_gone(outage.cause)
    assert outage.names("start") == [0, 1, 2, 3]


def test_the_rate_spaces_the_runs_out(desk):
    outage = desk.outage(4)
    started = time.monotonic()
    desk.type("dismiss", "--cause", outage.cause, "--yes", "--rate", "600 / Min")
    # A lower bound, which a slow machine cannot break.
    assert time.monotonic() - started >= 0.3


def test_a_run_dismissed_while_it_waits_its_turn_is_left_alone(desk):
    outage = desk.outage(2)
    action = bulk.Action("resume", cause=outage.cause)
    desk.type("dismiss", outage.runs[1])
    receipts = [bulk.apply(AppContext.of(desk.app), action, run) for run in outage.runs]
    assert [receipt.result for receipt in receipts] == ["done", "skipped"]


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_lost_step_needs_a_decision(desk):
    case = desk.case()
    rerun = case.step("a", "kill_child").delay()
    by_hand = chain(case.step("b", "kill_child"), case.step("c")).delay()
    desk.ended(rerun), desk.ended(by_hand)
    case.mend()
    assert "Pass --rerun-lost" in desk.type("resume", rerun.id, code=1).stderr
    assert f"--done {case.id('b')}=VALUE" in desk.type("show", by_hand.id).stdout
    assert case.id("b") in desk.type("resume", by_hand.id, "--done", "other=1", code=3).stderr

    desk.type("resume", rerun.id, "--rerun-lost")
    desk.type("resume", by_hand.id, "--done", f'{case.id("b").upper()}={{"paid": "a=b"}}')
    assert desk.ended(rerun).state == desk.ended(by_hand).state == "succeeded"
    assert case.names("start") == ["a", "a", "b", "c"]
    assert [one["inputs"] for one in case.events("start") if one["name"] == "c"] == [
        [{"paid": "a=b"}]
    ]


def test_an_expired_step_needs_a_decision(desk):
    run = desk.end(desk.case().step("a").set(expires=0.001, countdown=0.05))
    assert "Pass --rerun-expired" in desk.type("resume", run.id, code=1).stderr
    assert f"resume {run.id} --rerun-expired" in desk.type("show", run.id).stdout
    desk.type("resume", run.id, "--rerun-expired")
    assert desk.ended(run.id).state == "succeeded"


def test_cancel_lets_no_further_step_start(desk):
    case = desk.case()
    result = chain(case.step("a", gate="go"), case.step("b")).delay()
    case.wait_started("a")
    desk.seen(result)
    assert "still running" in desk.type("dismiss", result.id, code=1).stderr
    desk.type("cancel", result.id, "--no-wait")
    case.open()
    assert desk.ended(result).state == "cancelled"
    assert case.names("start") == ["a"]
    assert "already ended" in desk.type("cancel", result.id, code=1).stderr


def test_cancel_takes_back_the_resume_of_a_cause(desk):
    outage = desk.outage(2, gate="never")
    assert "nothing to cancel" in desk.type("cancel", "--cause", outage.cause).stdout
    outage.mend()
    desk.type("resume", outage.runs[0], "--no-wait")
    outage.wait("start")
    done = desk.type("cancel", "--cause", outage.cause, "--terminate", "--yes")
    assert ": 1 cancelled." in done.stdout
    assert [desk.ended(run).state for run in outage.runs] == ["cancelled", "failed"]


def test_an_unknown_id_is_cancelled_only_on_request(desk):
    case = desk.case()
    assert "--unseen" in desk.type("cancel", case.id("typo"), code=3).stderr
    desk.type("cancel", case.id("dry"), "--unseen", "--dry-run")
    assert "Unconfirmed" in desk.type("cancel", case.id("queued"), "--unseen").stdout
    listed = desk.type("cancel", case.id("other"), "--unseen", "--json").stdout
    assert '"unconfirmed"' in listed
    states = [desk.end(case.step(name)).state for name in ("typo", "dry", "queued")]
    assert states == ["succeeded", "succeeded", "cancelled"]


def test_a_broker_that_is_away_ends_the_action_at_once(desk):
    outage = desk.outage(3)
    with Redis() as gone:
        gone.stop()
        app = desk.new_app(broker_url=gone.url)
        failure = desk.type("resume", "--cause", outage.cause, "--yes", app=app, code=4)
    assert failure.stderr.count("unreachable") == 1
    assert resumes(desk, outage) == [0, 0, 0]
