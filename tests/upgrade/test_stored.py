"""Today's code takes over the journal, spool and messages that the release left behind.

``record.py`` shows what each run was. Whatever broke in it has since been mended.
"""

from pathlib import Path

import pytest

import failwell
from upgrade import dumps
from upgrade.rig import NEW, OLD, Rig

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log(r"shop\.step\[abandoned-X\] is lost"),
]

STATES = {
    "succeeded": "succeeded",
    "failed-lone": "failed",
    "failed-chain": "failed",
    "failed-chord": "failed",
    "stopped": "stopped",
    "lost": "failed",
    "partial": "partial",
    "failed-loop": "failed",
    **dict.fromkeys(("queued-chain", "queued-chord", "to-cancel", "abandoned"), "running"),
    **dict.fromkeys(("eta-due", "eta-far", "retrying"), "running"),
}


@pytest.fixture(scope="module", params=["redis", "postgres", "sqlite"])
def rig(request, servers, released):
    with Rig(released, *servers(request.param)) as rig:
        rig.fixture = fixture = dumps.read(request.param)
        dumps.load_redis(rig.broker, fixture["broker"])
        if "redis" in fixture:
            dumps.load_redis(rig.backend, fixture["redis"])
        else:
            dumps.load_sql(rig.backend, fixture["sql"])
            dumps.load_results(rig.app.backend, fixture["results"])
        spool = Path(rig.ask(OLD, "spool_folder"))
        for name, text in fixture["spool"].items():
            (spool / name).write_text(text)

        rig.untouched = {name: rig.case(name).report() for name in fixture["reports"]}
        failwell.cancel(rig.case("to-cancel").id("a"), app=rig.app)
        rig.worker(NEW, "celery,backlog,doomed,cut-off")
        yield rig


def facts(run):
    """What a report says, without the wording of its notes and tracebacks."""

    def pick(source, names):
        return source and {name: source[name] for name in names.split()}

    steps = [
        pick(step, "id task state arguments worker started ended allowed")
        | {"error": pick(step["error"], "type message place line")}
        | {"attempts": [attempt["state"] for attempt in step["attempts"]]}
        | {"failed_items": [item["key"] for item in step["failed_items"]]}
        for step in run["steps"]
    ]
    return pick(run, "id state started ended resumes gaps counts") | {"steps": steps}


@pytest.mark.parametrize("name", STATES)
def test_a_run_is_reported_as_the_release_reported_it(rig, name):
    assert rig.untouched[name]["state"] == STATES[name]
    assert facts(rig.untouched[name]) == facts(rig.fixture["reports"][name])


def test_a_run_is_found_by_its_arguments_and_its_error(rig):
    handler, run = failwell.runs(search="case=failed-chord BROKE", app=rig.app)
    assert handler.steps[0].task == "shop.ended"  # Its arguments have the run's error.
    assert run.id == rig.untouched["failed-chord"]["id"]


def test_a_traceback_is_whole(rig):
    now, then = rig.untouched["failed-lone"], rig.fixture["reports"]["failed-lone"]
    assert now["steps"][0]["error"]["traceback"] == then["steps"][0]["error"]["traceback"] != ""


def check_succeeds(case, starts, final, value, endings=("succeeded",)):
    run = case.seen(lambda run: run["state"] == "succeeded")
    assert set(case.states(run).values()) == {"succeeded"}
    assert case.value(final) == value
    assert case.names("start") == list(starts)
    assert case.names("ended", len(endings)) == list(endings)
    return run


@pytest.mark.parametrize(
    ("name", "starts", "final", "value"),
    [
        ("failed-lone", "X", "X", "X()"),
        ("failed-chain", "Xb", "b", "b(X(a()))"),
        ("failed-chord", "Xb", "b", "b([a(), X()])"),
        ("stopped", "Xb", "b", "b(X(a()))"),
        ("partial", "r", "b", "b(looped)"),
        ("failed-loop", "rsb", "b", "b(looped)"),
    ],
)
def test_a_resume_runs_only_what_is_left(rig, name, starts, final, value):
    case = rig.case(name)
    assert failwell.resume(case.id("X"), app=rig.app).get(timeout=60, interval=0.05) == value
    run = check_succeeds(case, starts, final, value)
    assert (run["id"], run["resumes"]) == (rig.fixture["reports"][name]["id"], 1)
    assert case.names("errback") == []


def test_a_lost_step_runs_again_only_when_asked(rig):
    case = rig.case("lost")
    with pytest.raises(failwell.CannotResume, match="rerun_lost"):
        failwell.resume(case.id("X"), app=rig.app)
    failwell.resume(case.id("X"), rerun_lost=True, app=rig.app)
    check_succeeds(case, "Xb", "b", "b(X(a()))")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("unseen", "b(X())"),
        ("queued-chain", "b(X(a()))"),
        ("queued-chord", "b([a(), X()])"),
        ("eta-due", "b(X(a()))"),
        ("retrying", "b(X(a()))"),
    ],
)
def test_a_message_in_flight_carries_its_run_to_the_end(rig, name, value):
    run = check_succeeds(rig.case(name), "Xb", "b", value)
    assert not run["gaps"]
    if name != "unseen":
        assert run["id"] == rig.fixture["reports"][name]["id"]


@pytest.mark.parametrize("name", ["cancelled", "to-cancel"])
def test_a_cancel_by_either_version_stops_a_message_in_flight(rig, name):
    case = rig.case(name)
    assert case.ended()["state"] == "cancelled"
    with pytest.raises(failwell.Cancelled):
        case.value("b")
    assert case.names("start") == []
    # The old sender saved no message, so a resume needs a worker to have met it.
    case.seen(lambda run: run["state"] == "cancelled" and (run["cause"] or {}).get("arguments"))
    assert case.states(case.ended())["X"] == "cancelled"
    failwell.resume(case.id("X"), app=rig.app)
    case.seen(lambda run: run["state"] == "succeeded")
    assert (case.value("b"), case.names("start")) == ("b(X(a()))", ["X", "b"])


def test_a_step_that_waits_for_its_eta_is_cancelled(rig):
    case = rig.case("eta-far")
    assert case.states(case.report()) == {"a": "succeeded", "X": "pending", "b": "pending"}
    failwell.cancel(case.id("X"), app=rig.app)
    assert case.ended()["state"] == "cancelled"
    assert (case.names("ended", 1), case.names("start")) == (["cancelled"], [])


def test_the_step_of_a_worker_that_died_before_the_upgrade_is_ended_and_resumed(rig):
    case = rig.case("abandoned")
    assert case.states(case.ended()) == {"a": "succeeded", "X": "lost", "b": "skipped"}
    assert (case.names("errback", 1), case.names("ended", 1)) == (["WorkerLostError"], ["failed"])
    failwell.resume(case.id("X"), rerun_lost=True, app=rig.app)
    check_succeeds(case, "Xb", "b", "b(X(a()))", ["failed", "succeeded"])


def test_a_spooled_success_is_replayed(rig):
    case = rig.case("spooled-success")
    run = case.ended()
    assert (run["state"], case.states(run)) == ("succeeded", {"X": "succeeded", "b": "succeeded"})
    assert case.names("start") == []


def test_a_spooled_failure_is_replayed_and_resumed(rig):
    case = rig.case("spooled-failure")
    run = case.ended()
    assert case.states(run) == {"a": "succeeded", "X": "failed", "b": "skipped"}
    assert run["steps"][1]["error"]["message"] == "it broke"
    failwell.resume(case.id("X"), app=rig.app)
    check_succeeds(case, "Xb", "b", "b(X(a()))", endings=())


def test_a_succeeded_run_outlasts_the_upkeep_and_does_not_run_again(rig):
    # By then this worker has swept and pruned.
    rig.case("abandoned").seen(lambda run: run["state"] != "running" or run["resumes"])
    case = rig.case("succeeded")
    assert facts(case.report()) == facts(rig.fixture["reports"]["succeeded"])
    assert (case.names("start"), case.names("ended")) == ([], [])
