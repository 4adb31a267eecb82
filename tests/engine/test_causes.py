"""Which failures count as one cause, when it goes away, and when it raises an alert."""

import pytest
import redis
from celery import group

import failwell
from apps.front_ends import Desk
from support import wait_for

pytestmark = pytest.mark.worker

BILLING = """
from lab.app import app

@app.task(name="lab.bill")
def bill(case, number):
    if number < 0:
        raise ValueError(f"refund {number} is too large")
    raise ValueError(f"invoice {number} has no address")
"""


@pytest.fixture(scope="module", params=["redis", "postgres"])
def desk(request, servers):
    with Desk(*servers(request.param)) as desk:
        desk.worker()
        desk.worker()
        yield desk


def test_numbers_in_the_message_do_not_split_a_cause(desk):
    outage, other = desk.outage(6), desk.outage(1)
    assert len({desk.report(run).cause.error.message for run in outage.runs}) == 6
    cause = desk.causes()[outage.cause]
    assert (cause["runs"], cause["kind"], cause["task"]) == (6, "failed", "lab.upstream")
    assert (cause["type"], cause["place"]) == (outage.name, "apps.front_ends.tasks.call_upstream")
    assert cause["first"] < cause["last"]
    assert other.cause != outage.cause


def test_a_cause_is_one_place_and_survives_a_deploy_that_moves_it(servers):
    with Desk(*servers("redis")) as desk:
        case, runs = desk.case(), []
        for deploy, source in enumerate((BILLING, "import os\n\n\n" + BILLING), 1):
            (desk.folder / "billing.py").write_text(source)
            with desk.worker("billing", cwd=desk.folder, concurrency=1):
                runs += [desk.end(case.task("bill", number=n)) for n in (deploy, -deploy)]
        assert len({run.cause.error.line for run in runs}) == 4
        invoice, refund, later_invoice, later_refund = (desk.cause_of(run.id) for run in runs)
        assert invoice == later_invoice != refund == later_refund


@pytest.mark.expects_log(r"item \S+ failed: ItemError", r"items: \d+ succeeded")
def test_failed_items_are_one_cause_until_they_are_redone(desk):
    case = desk.case()
    loops = [
        case.task("loop", keys=[1, 2, 3, 4], behave=behave, checkpoint=True)
        for behave in ({"1": "fail", "3": "fail"}, {"2": "fail"})
    ]
    [found] = {desk.cause_of(desk.end(loop).id) for loop in loops}
    cause = desk.causes()[found]
    assert (cause["kind"], cause["type"], cause["runs"]) == ("item", "ItemError", 2)
    case.mend()
    desk.type("resume", "--cause", found, "--yes")
    desk.wait_until_gone(found)
    assert case.names("item") == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4]


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_lost_steps_are_one_cause(desk):
    case = desk.case()
    sent = [case.step(name, "kill_child").delay() for name in "ab"]
    [found] = {desk.cause_of(desk.ended(result).id) for result in sent}
    assert (desk.causes()[found]["kind"], desk.causes()[found]["runs"]) == ("lost", 2)


@pytest.mark.expects_log("stopped: access revoked")
def test_stops_are_listed_apart_and_raise_no_alert(desk):
    case = desk.case()
    [stop] = {desk.cause_of(desk.end(case.step(name, "stop")).id) for name in "abc"}
    outage = desk.outage(1)
    causes = desk.causes()
    assert (causes[stop]["expected"], causes[outage.cause]["expected"]) == (True, False)
    listing = desk.type("causes", terminal=True).output
    assert listing.index(outage.cause) < listing.index("Expected endings") < listing.index(stop)
    outage.wait("alert")
    assert desk.diary.read(causes[stop]["type"], "alert") == []


def test_a_run_with_two_causes_is_in_both(desk):
    case = desk.case()
    allowed = failwell.allow_failure(case.step("b", "quota"))
    run = desk.end(group(case.step("a", "exit"), allowed))
    causes = desk.causes()
    kinds = {
        causes[one]["type"]: causes[one]["kind"] for one in desk.json("show", run.id)["causes"]
    }
    assert kinds == {"TaskExited": "failed", "QuotaError": "allowed"}


def test_a_cause_stays_until_its_resumed_runs_have_succeeded(desk):
    outage = desk.outage(2, gate="go")
    desk.type("resume", "--cause", outage.cause, "--yes", code=1)
    for run in outage.runs:
        desk.seen(run, lambda run: run.resumes == 1 and run.state == "failed")
    assert desk.causes()[outage.cause]["runs"] == 2
    outage.mend()
    desk.type("resume", "--cause", outage.cause, "--yes", "--no-wait")
    outage.wait("start")
    assert desk.causes()[outage.cause]["runs"] == 2
    outage.open()
    desk.wait_until_gone(outage.cause)
    assert [desk.report(run).state for run in outage.runs] == ["succeeded"] * 2
    assert len(outage.events("alert")) == 1


def test_dismiss_ends_a_cause_but_keeps_the_run(desk):
    outage = desk.outage(2)
    first, second = outage.runs
    before = desk.report(first)
    desk.type("dismiss", first)
    assert desk.causes()[outage.cause]["runs"] == 1
    after = desk.report(first)
    assert (after.state, after.dismissed, after.ended) == ("failed", True, before.ended)
    desk.type("dismiss", second)
    assert outage.cause not in desk.causes()

    desk.type("resume", first, code=1)
    assert not desk.seen(first, lambda run: run.resumes and run.state == "failed").dismissed
    assert desk.causes()[outage.cause]["runs"] == 1


def test_one_outage_is_one_alert_and_its_return_is_another(desk):
    outage = desk.outage(24)
    assert len({desk.report(run).cause.worker for run in outage.runs}) == 2
    [alert] = outage.wait("alert")
    assert alert["cause"]["id"] == outage.cause
    assert alert["run"] in outage.runs

    desk.type("dismiss", "--cause", outage.cause, "--yes")
    later = desk.more(outage, 12)
    _, again = outage.wait("alert", 2)
    assert again["run"] in later


def test_an_alert_outlives_its_sender_and_a_second_outage_alerts_again(servers):
    with Desk(*servers("redis"), failwell_lease="1s", failwell_alert_again_after="1h") as desk:
        doomed = desk.worker(settings={"lab_die": "before alerting"}, pool="solo")
        outage = desk.outage(1)
        wait_for(lambda: not doomed.alive())
        assert outage.events("alert") == []
        desk.worker(pool="solo")
        [first] = outage.wait("alert")
        assert (first["cause"]["id"], [first["run"]]) == (outage.cause, outage.runs)

        desk.more(outage, 2)
        with redis.Redis.from_url(desk.settings["result_backend"]) as journal:
            [index] = journal.keys(f"*:tag:cause:{outage.cause}")
            for run in journal.zrange(index, 0, -1):
                journal.zincrby(index, -3_600_001, run)
            later = desk.more(outage, 3)
            wait_for(lambda: not journal.keys("*:memos:job"))
        assert [alert["run"] for alert in outage.events("alert")] == [*outage.runs, later[0]]
