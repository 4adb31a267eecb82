"""An action on many runs, as several processes and people meet it."""

import pytest
from celery import group
from cryptography.fernet import Fernet

from apps.front_ends.pressing import confirm, finished, hidden, read
from failwell.context import AppContext
from failwell.core.payloads import MissingKey
from failwell.engine import jobs
from failwell.engine.resume.choice import Options
from failwell.errors import CannotResume
from failwell.operate import browse, bulk
from failwell.operate.batch import choosing, driving, record, steering
from failwell.operate.bulk import Action
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def desk(desk):
    desk.context = AppContext.of(desk.app)
    return desk


@pytest.fixture
def client(desk):
    return desk.client()


def resumes(desk, outage):
    return [desk.report(run).resumes for run in outage.runs]


def begin(desk, outage, owner="first", **options):
    action = Action("resume", id=outage.cause, by="ann", **options)
    return steering.begin(desk.context, action, outage.runs, owner)


def ended(desk, id):
    return wait_for(lambda: (one := record.read(desk.store, id)).ended and one, what="its end")


def test_a_worker_goes_on_where_a_driver_died_and_resumes_no_run_twice(desk):
    outage = desk.outage(4)
    batch, seen = begin(desk, outage), []

    def die_at_the_second(receipt):
        seen.append(receipt)
        if len(seen) == 2:
            raise SystemExit

    driver = driving.Driver(desk.context, batch.id, "first", die_at_the_second)
    with pytest.raises(SystemExit):
        [driver.advance() for _ in outage.runs]
    assert [desk.ended(run).state for run in outage.runs] == ["failed"] * 4
    driver.let_go()  # As its lease would, later.
    assert ended(desk, batch.id).marks == record.FAILED * 4
    assert resumes(desk, outage) == [1, 1, 1, 1]


def test_a_stop_counts_the_runs_that_a_dead_driver_had_in_hand(desk):
    outage = desk.outage(3)
    batch = begin(desk, outage)
    bulk.apply(desk.context, steering.action_of(desk.context, batch), outage.runs[0])
    record.change(desk.store, batch.id, lambda one: vars(one).update(in_hand=3, stopped="Enough."))
    driving.Driver(desk.context, batch.id, "first").let_go()
    assert ended(desk, batch.id).marks == record.FAILED + record.LEFT * 2


def test_two_actions_on_one_cause_never_fight_in_silence(desk, client):
    outage = desk.outage(4, gate="go")
    outage.mend()
    path = f"/causes/{outage.cause}"
    asked_before = hidden(client.get(f"{path}/dismiss").text)
    first = confirm(client, f"{path}/resume", rate="1/h")
    other_process = desk.client()
    wait_for(lambda: "running 1 To go 3" in read(other_process.get(first.location)), what="a run")
    assert first.location in other_process.get("/runs").text

    refused = other_process.post(f"{path}/dismiss", data=asked_before)
    assert "under way, at most 1 an hour, with 3 runs to go" in read(refused, 409)
    assert "--replace" in desk.type("resume", "--cause", outage.cause, "-y", code=1).stderr
    second = confirm(other_process, f"{path}/resume", replace=first.location.rpartition("/")[2])
    assert "stopped it, to resume the cause instead" in read(client.get(first.location))
    outage.open()
    assert "Succeeded 3 Failed again 0 Had nothing to resume 1" in finished(client, second)
    assert "Succeeded 1 Failed again 0 Left as they were 3" in finished(client, first)
    assert outage.names("start") == [0, 1, 2, 3]


def test_a_cancel_of_the_cause_stops_its_resume(desk, client):
    outage = desk.outage(3, gate="never")
    outage.mend()
    resume = confirm(client, f"/causes/{outage.cause}/resume", rate="1/h")
    outage.wait("start")
    done = desk.type("cancel", "--cause", outage.cause, "--terminate", "--yes")
    assert "This stops it" in done.stderr
    assert ": 1 cancelled." in done.stdout
    assert "Ended another way 1 Left as they were 2" in finished(client, resume)


def test_of_two_that_begin_at_once_one_acts(desk):
    outage = desk.outage(1)
    [cause] = [one for one in browse.causes(desk.context) if one.id == outage.cause]
    one, other = (
        steering.begin(desk.context, Action(verb, id=verb + cause.id), outage.runs, "me", cause)
        for verb in ("dismiss", "resume")
    )
    assert (one.is_acting, other.is_acting) == (True, False)
    assert "began first" in other.stopped
    driving.Driver(desk.context, one.id, "me").advance()


@pytest.mark.expects_log("stopped: access revoked")
def test_a_dismissal_names_the_other_causes_and_its_undo_restores_them(desk, client):
    case = desk.case()
    run = desk.end(group(case.step("a", "stop"), case.task("upstream")))
    causes = {id: desk.causes()[id] for id in desk.json("show", run.id)["causes"]}
    [stop] = [id for id, one in causes.items() if one["expected"]]
    question = read(client.get(f"/causes/{stop}/dismiss"))
    assert f"leave other causes too: {case.name} in lab.upstream : 1 of its 1 run" in question
    assert case.name in read(client.get(f"/runs/{run.id}/dismiss"))
    done = desk.type("dismiss", "--cause", stop, "--yes")
    assert f"({case.name} in lab.upstream)" in done.stderr
    assert causes.keys().isdisjoint(desk.causes())

    assert "1 restored" in desk.type("dismiss", "--undo", done.stderr.split()[-1], "-y").stdout
    assert causes.keys() <= desk.causes().keys()
    assert desk.report(run.id).ended == run.ended


def test_a_form_acts_once_and_never_on_more_than_it_named(desk, client):
    outage = desk.outage(2)
    path = f"/causes/{outage.cause}/dismiss"
    form = hidden(client.get(path).text)
    for unconfirmed in ({}, form | {"runs": 1}):
        assert "has changed" in read(client.post(path, data=unconfirmed), 409)
    first = client.post(path, data=form)
    assert "Dismissed 2" in finished(client, first)
    assert client.post(path, data=form).location == first.location

    for _ in range(2):
        again = client.post(f"/runs/{outage.runs[0]}/resume", data={"once": "abcd1234"})
        assert (again.status_code, desk.ended(outage.runs[0]).resumes) == (303, 1)
    client.post(f"/runs/{outage.runs[0]}/dismiss")
    undone = finished(client, client.post(f"{first.location}/undo"))
    assert "Restored 1 Had nothing to restore 1" in undone


def test_the_command_line_reports_outcomes(desk, monkeypatch):
    monkeypatch.setattr(record, "_PAGE", 2)
    monkeypatch.setattr(choosing, "_PAGE", 2)
    for module in (record, driving):
        monkeypatch.setattr(module, "TRIAL", 2)
    outage = desk.outage(3)
    words = ("resume", "--cause", outage.cause, "--yes")
    stopped = desk.type(*words, code=1)
    assert ": 0 succeeded, 2 failed again, 1 left as they were." in stopped.stdout
    assert "first 2 runs have all failed again" in stopped.stderr
    assert [one["outcome"] for one in desk.json(*words, "--keep-going", code=1)] == ["failed"] * 3
    assert "It ended as failed" in desk.type("resume", outage.runs[0], code=1).stderr
    outage.mend()
    assert ": 3 succeeded, 0 failed again." in desk.type(*words).stdout


def test_without_waiting_the_workers_send_the_rest_with_their_corrections(desk):
    outage = desk.outage(22, gate="go")
    outage.mend()
    left = desk.type("resume", "--cause", outage.cause, "-y", "--no-wait", "--set", "number=7")
    assert "20 still running, 2 to go" in left.stdout
    outage.open()
    batch = ended(desk, record.listed(desk.store)[0].id)
    assert (batch.marks, batch.corrections) == (record.DONE * 22, "")
    assert outage.names("done") == [7] * 22

    record.change(desk.store, batch.id, lambda one: setattr(one, "ended", 1))

    def is_dropped():
        # Each time, since a worker that had read its true end will put the job off for a day.
        desk.store.swap_memos([jobs.put_off(steering.job_of(batch.id), 0)])
        return not record.read(desk.store, batch.id)

    wait_for(is_dropped, what="it to be dropped")
    assert record.runs_at(desk.store, batch.id, [0]) == {}


@pytest.mark.parametrize("ended_by", ["a person", "time"])
def test_a_slow_trial_does_not_hold_the_rest_back_for_ever(desk, client, monkeypatch, ended_by):
    for module in (record, driving):
        monkeypatch.setattr(module, "TRIAL", 1)
    outage = desk.outage(2, gate="go")
    outage.mend()
    page = confirm(client, f"/causes/{outage.cause}/resume").location
    wait_for(lambda: "Send the rest now" in read(client.get(page)), what="the trial")
    assert sum(resumes(desk, outage)) == 1
    if ended_by == "time":
        monkeypatch.setattr(driving, "PATIENCE", 0)
    else:
        client.post(f"{page}/go")
    wait_for(lambda: "Still running 2" in read(client.get(page)), what="the rest")
    outage.open()
    assert ended(desk, page.rpartition("/")[2]).marks == record.DONE * 2


def test_a_repeated_action_does_not_fill_the_journal(desk, monkeypatch):
    monkeypatch.setattr(record, "_LISTED", 2)
    ids = ["one", "two", "three"]
    for id in ids:
        steering.begin(desk.context, Action("resume", id=id), ["pruned"], "me")
        assert driving.Driver(desk.context, id, "me").advance() is None
        assert record.runs_at(desk.store, id, [0]) == {}
    assert [bool(record.read(desk.store, id)) for id in ids] == [False, True, True]


def test_corrections_wait_encrypted(desk):
    context = AppContext.of(desk.new_app(failwell_encryption_keys=[Fernet.generate_key().decode()]))
    options = Options(arguments={None: {"password": "hunter2"}})
    batch = steering.begin(context, Action("resume", options, id="sealed"), [], "me")
    assert steering.action_of(context, batch).options == options
    with pytest.raises(MissingKey):
        steering.action_of(desk.context, batch)


def test_a_killed_step_is_as_unknown_as_a_lost_one(desk, client):
    case = desk.case()
    result = case.step("a", gate="go").delay()
    case.wait_started("a")
    desk.cancel(result, terminate=True)
    assert desk.ended(result).state == "cancelled"
    assert "may already have done its work" in read(client.get(f"/runs/{result.id}"))
    with pytest.raises(CannotResume, match="was killed"):
        desk.resume(result)
    case.open()
    desk.resume(result, rerun_lost=True)
    assert (desk.ended(result).state, case.names("start")) == ("succeeded", ["a", "a"])


def test_a_cancel_during_the_last_step_says_that_it_came_too_late(desk, client):
    case = desk.case()
    result = case.step("a", gate="go").delay()
    case.wait_started("a")
    page = confirm(client, f"/runs/{result.id}/cancel").location
    assert "It ends once its running steps have" in read(client.get(page))
    case.open()
    assert "too late" in "".join(desk.ended(result).notes)
    assert "The cancel came too late" in read(client.get(page))
