"""``roll-back``, and a rolled-back run in the other front ends."""

import pytest

import failwell

pytestmark = pytest.mark.worker


def order(case, fault="exception"):
    refund = case.task("step", name="refund")
    return failwell.undoable(case.step("charge"), refund) | case.step("X", fault)


def test_a_cause_is_rolled_back_after_a_question_and_is_never_resumed(desk):
    case = desk.case("Undo")
    charge = failwell.undoable(case.task("step", name="charge"), case.task("step", name="refund"))
    last = case.task("upstream", number=0).set(immutable=True)
    runs = [desk.end(charge.clone() | last.clone()).id for _ in range(2)]
    words = ("roll-back", "--cause", cause := desk.cause_of(runs[0]))
    assert f"roll-back {runs[0]}" in desk.type("show", runs[0]).stdout
    assert "will roll back 2 runs" in desk.type(*words, input="n\n", code=1).stderr
    assert "Would roll back 2 runs" in desk.type(*words, "--dry-run").stdout
    assert [desk.report(run).history for run in runs] == [[], []]

    assert "2 rolled back, 0 failed" in desk.type(*words, "--rate", "50/s", input="y\n").stdout
    assert [desk.ended(run).state for run in runs] == ["rolled_back"] * 2
    assert cause not in desk.causes()
    case.mend()
    for verb in ("resume", "roll-back"):
        assert "has been rolled back" in desk.type(verb, runs[0], code=1).stderr
    assert case.names("done") == ["charge", "charge", "refund", "refund"]

    assert runs[0][:8] in desk.type("runs", "--state", "rolled back").stdout
    assert "Undoes lab.step" in desk.type("show", runs[0]).stdout
    client = desk.client()
    page = client.get(f"/runs/{runs[0]}").text
    assert ("rolled_back" in page, "Undoes lab.step" in page, ">Resume<" in page) == (
        True,
        True,
        False,
    )
    assert runs[0] in client.get("/runs?state=rolled_back").text


@pytest.mark.expects_log("WorkerLostError", "exited with")
def test_a_person_answers_for_a_lost_step(desk):
    case = desk.case("Undo")
    run = desk.end(order(case, "kill_child")).id
    assert "--done STEP=VALUE or --not-done STEP" in desk.type("roll-back", run, code=1).stderr
    desk.type("roll-back", run, run, "--not-done", case.id("X"), code=2)
    desk.type("roll-back", run, "--not-done", case.id("X"))
    assert desk.ended(run).state == "rolled_back"
    assert case.events("start")[-1]["inputs"] == ["charge()"]
