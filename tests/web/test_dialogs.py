"""Acting from Chromium: on the dashboard's own server with Redis, and in Django with PostgreSQL."""

import pytest
from celery import chain, group
from selenium.webdriver import ActionChains, Keys

import failwell
from apps.front_ends.pressing import confirm, read
from support import wait_for

pytestmark = pytest.mark.worker

#: For what is the same wherever the dashboard runs.
once = pytest.mark.parametrize("at_work", ["redis"], indirect=True)


def test_a_resume_that_fails_again_says_so_and_stops(me):
    outage = me.desk.outage(23)
    me.visit(f"/causes/{outage.cause}")
    me.open("Resume all")
    me.field("[name=rate]").send_keys("fast", Keys.ENTER)
    me.sees("Resume 23 runs?", "'fast' is not a rate")
    me.field("[name=rate]").clear()
    me.field("[name=rate]").send_keys("100/s")
    me.agree()
    me.sees("first 20 runs have all failed again", "Failed again 20", "at most 100 a second")
    assert sorted(me.desk.report(run).resumes for run in outage.runs) == [0] * 3 + [1] * 20

    outage.mend()
    me.control("Open the cause (23 runs)").click()
    me.open("Resume all")
    me.agree()
    me.sees("all succeeded", "Succeeded 23 Failed again 0", "Back to the causes")
    assert outage.names("done") == list(range(23))


def test_a_dismissal_takes_the_runs_that_were_confirmed_and_can_be_undone(me):
    outage = me.desk.outage(2)
    first = me.desk.causes()[outage.cause]["first"]
    me.visit(f"/causes/{outage.cause}")
    me.open("Dismiss")
    me.sees("Dismiss 2 runs?")
    later = me.desk.more(outage, 3)
    me.agree()
    me.sees("Dismissed 2", "Open the cause (3 runs)", "Undo")
    assert not any(me.desk.report(run).dismissed for run in later)
    me.control("Undo").click()
    me.sees("Restored 2", "Open the cause (5 runs)")
    # They are no longer the first to go from a full journal.
    me.desk.store.trim("dismissed", 0, None, 100)
    cause = me.desk.causes()[outage.cause]
    assert (cause["runs"], cause["first"]) == (5, first)


@once
@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_lost_steps_result_is_given_by_keyboard_on_a_small_screen(me):
    case = me.desk.case()
    run = me.desk.end(chain(case.step("a", "kill_child"), case.step("b")))
    me.resize(360, 380)
    me.visit(f"/runs/{run.id}")
    me.sees("may already have done its work")
    me.open("Decide and resume")
    for _ in range(12):
        ActionChains(me.browser).send_keys(Keys.TAB).perform()
        assert me.browser.execute_script("return !!document.activeElement.closest('dialog')")
    fits = """const [box, list] = ['dialog', '.answers'].map((one) => document.querySelector(one));
        const {top, bottom, right} = box.getBoundingClientRect();
        return top >= 0 && bottom <= 380 && right <= 360 && list.scrollHeight > list.clientHeight"""
    assert me.browser.execute_script(fits)
    ActionChains(me.browser).send_keys(Keys.ESCAPE).perform()
    wait_for(lambda: me.browser.switch_to.active_element.text == "Decide and resume", what="focus")

    me.open("Decide and resume")
    me.agree()
    me.sees("Tick “Run lost steps again”")
    me.field("[name^=done]").send_keys('{"paid": 5}', Keys.ENTER)
    me.sees("It succeeded.")
    assert [(one["name"], one["inputs"]) for one in case.events("start")] == [
        ("a", []),
        ("b", [{"paid": 5}]),
    ]


def test_a_run_fails_again_is_corrected_and_is_forgotten(me):
    outage = me.desk.outage(1, password="hunter2-hunter2")
    [run] = outage.runs
    me.visit(f"/runs/{run}")
    ActionChains(me.browser).double_click(me.control("Resume")).perform()
    me.sees("It failed again.", "Resume with changes")
    assert me.desk.report(run).resumes == 1

    outage.mend()
    me.open("Resume with changes")
    assert me.field("[name$=':password']").get_property("type") == "password"
    assert "hunter2" not in me.browser.page_source
    me.field("[name$=':number']").send_keys("seven", Keys.ENTER)
    me.sees("takes number as int")
    me.field("[name$=':number']").clear()
    me.field("[name$=':number']").send_keys("7", Keys.ENTER)
    me.sees("It succeeded.", "Forget")
    assert outage.names("done") == [7]

    me.open("Forget")
    me.agree()
    me.sees("The run has been erased")
    with pytest.raises(failwell.UnknownRun):
        me.desk.report(run)


@once
@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_roll_back_asks_about_a_lost_step(me):
    case = me.desk.case()
    first = failwell.undoable(case.step("a"), undo=case.step("undo-a"))
    lost = failwell.undoable(case.step("b", "kill_child"), undo=case.step("undo-b"))
    run = me.desk.end(first | lost)
    me.visit(f"/runs/{run.id}")
    me.open("Roll back")
    me.field("[value=yes]").click()
    me.agree()
    me.sees("Give a result")
    me.field("[name^=done]").send_keys("receipt", Keys.ENTER)
    me.sees("It ended as rolled back.")
    assert [(one["name"], one["inputs"]) for one in case.events("start")[2:]] == [
        ("undo-b", ["receipt"]),
        ("undo-a", ["a()"]),
    ]


@pytest.mark.expects_log("stopped: access revoked")
def test_a_dialog_names_other_causes_and_an_action_that_began_meanwhile(me):
    outage = me.desk.outage(2)
    me.desk.end(group(outage.step("a", "stop"), outage.task("upstream")))
    path = f"/causes/{outage.cause}"
    me.visit(path)
    me.open("Dismiss")
    me.sees("leave other causes too: Stop in lab.step: 1 of its 1 run")
    other_process = me.desk.client()
    resume = confirm(other_process, f"{path}/resume", rate="1/h").location
    wait_for(lambda: "Failed again 1" in read(other_process.get(resume)), what="the first run")
    me.agree()
    me.sees("Another action on this cause", "at most 1 an hour, with 2 runs to go")
    me.field("[name=replace]").click()
    me.agree()
    me.sees("Dismissed 3")
    me.visit(resume)
    me.sees("stopped it, to dismiss the cause instead", "Left as they were 2")


@pytest.mark.parametrize("kills", [False, True])
def test_a_cancel_says_what_came_of_it(me, kills):
    case = me.desk.case()
    run = me.desk.seen(case.step("a", gate="go").delay()).id
    case.wait_started("a")
    me.visit(f"/runs/{run}")
    me.open("Cancel")
    if kills:
        me.field("[name=terminate]").click()
    me.agree()
    if kills:
        me.sees("It ended as cancelled", "may already have done its work", "Decide and resume")
    else:
        me.sees("It ends once its running steps have")
        case.open()
        me.sees("The cancel came too late")


@once
@pytest.mark.expects_log(r"is lost: \S+ died")
def test_an_answer_does_not_hold_for_an_attempt_that_was_lost_since(me):
    case = me.desk.case()
    run = me.desk.end(case.step("a", "kill_child")).id
    me.visit(f"/runs/{run}")
    me.open("Decide and resume")
    me.field("[name=rerun_lost]").click()
    me.field("[name$=':name']").send_keys("new")
    me.desk.resume(run, rerun_lost=True)
    me.desk.ended(run)
    case.mend()
    me.agree()
    me.sees("Somebody has acted on this run")
    # A double click's second half, had the answer been that quick.
    slow = "new MouseEvent('click', {detail: 2, bubbles: true, cancelable: true})"
    click = f"return document.querySelector('dialog button').dispatchEvent({slow})"
    assert (me.browser.execute_script(click), me.desk.report(run).resumes) == (False, 1)
    me.field("[name$=':name']").send_keys(Keys.ENTER)
    me.sees("It succeeded.")
    assert case.names("start") == ["a", "a", "new"]


def test_with_no_worker_a_resume_outlives_the_dashboard(me):
    outage = me.desk.outage(6)
    outage.mend()
    me.worker.stop()
    me.visit(f"/causes/{outage.cause}")
    me.open("Resume all")
    me.sees("No worker is alive")
    me.field("[name=rate]").send_keys("2/s", Keys.ENTER)
    me.sees("No worker is alive", "To go")
    page = me.browser.current_url
    me.server.kill()
    assert 0 in [me.desk.report(run).resumes for run in outage.runs]

    me.start()
    me.browser.get(page)
    me.sees("Still running 6")
    me.worker = me.desk.worker()
    me.sees("all succeeded")
    assert outage.names("start") == list(range(6))
