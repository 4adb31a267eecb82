"""``report``: the whole run from any id, with no secret in it."""

import json

import pytest
from celery import chord, group

import failwell
from lab import Lab

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis"), failwell_max_message_bytes="20 KB") as lab:
        lab.main = lab.worker(concurrency=3)
        yield lab


def everything(run):
    return str(run) + json.dumps(run.as_dict())


def test_any_id_gives_the_run_while_it_runs_and_after(lab):
    case = lab.case()
    header = [case.step("s"), case.step("slow", gate="go")]
    result = (case.step("a") | chord(header, case.step("b"))).delay()
    now = {"a": "succeeded", "s": "succeeded", "slow": "running", "b": "pending"}
    run = lab.seen(result, lambda run: case.states(run) == now)
    assert (run.state, run.cause, run.ended) == ("running", None, None)
    elsewhere = lab.new_app()
    typed = f"  {run.id.upper()}\n"
    for reference in (run.id, typed, result.parent, result.parent.id, *map(case.id, now)):
        assert failwell.report(reference, app=elsewhere).id == run.id
    case.open()
    result.get(timeout=30)
    run = failwell.report(result)
    assert run.state == "succeeded"
    step = run.steps[2]
    assert (step.worker, len(step.attempts)) == (lab.main.name, 1)
    assert step.started < step.ended


def test_a_run_prints_as_a_tree(lab):
    add, div = lab.app.tasks["lab.add"], lab.app.tasks["lab.div"]
    run = lab.ended(chord([add.s(1, 2) | div.s(0) | add.s(1), add.s(3, 4)], add.s([])).delay())
    assert str(run).splitlines() == [
        f"run {run.id} failed",
        "├─ group of 2",
        "│  ├─ chain",
        "│  │  ├─ lab.add(x=1, y=2) succeeded",
        "│  │  ├─ lab.div(x=3, y=0) failed: ZeroDivisionError: division by zero",
        "│  │  └─ lab.add skipped",
        "│  └─ lab.add(x=3, y=4) succeeded",
        "└─ lab.add skipped",
    ]


def test_a_wide_group_prints_folded_around_what_went_wrong(lab):
    case = lab.case()
    members = [case.step(str(n), "exception" if n == 37 else None) for n in range(40)]
    run = lab.ended(group(members).delay())
    assert list(case.states(run)) == [str(n) for n in range(40)]
    assert "name='37'" in str(run)
    assert "and 29 more succeeded" in str(run)


def test_a_run_is_unknown_until_a_worker_has_seen_it(lab):
    case = lab.case()
    single = case.step("a").set(queue="nobody").delay()
    several = group(case.steps("bc")).apply_async(queue="nobody")
    for reference in (single, several, "no-such-id", "", None):
        with pytest.raises(failwell.UnknownRun):
            lab.report(reference)


def test_a_delay_inside_a_task_starts_a_run_that_knows_its_parent(lab):
    result = lab.case().task("spawn").delay()
    child = lab.ended(result.get(timeout=30))
    parent = lab.ended(result)
    assert (child.parent, len(parent.steps), parent.parent) == (parent.id, 1, None)


def test_secrets_stay_out_of_arguments_and_errors(lab):
    options = {"db": "postgres://me:url-secret@db/x", "deep": [{"apiKey": "key-secret"}], "n": 7}
    run = lab.ended(lab.app.tasks["lab.login"].delay("ada", "positional-secret", options=options))
    assert "secret" not in everything(run)
    assert "user='ada', password=***" in run.cause.arguments
    assert "ada could not log in with *** and {'db': 'postgres://me:***@db/x'" in str(run)


@pytest.mark.parametrize("install", [True, False])
def test_the_senders_own_argsrepr_is_honoured(lab, install):
    login = lab.new_app(install=install).tasks["lab.login"]
    run = lab.ended(login.apply_async(("4111-1111", "x"), argsrepr="(<card>)").id)
    assert run.cause.arguments == "(<card>)"
    assert "4111-1111" not in everything(run)


@pytest.mark.parametrize(
    ("task", "padding", "why"),
    [("unsaved", "private", "resumable=False"), ("step", "private" * 5000, "max_message_bytes")],
    ids=["unsaved", "large"],
)
def test_an_unsaved_message_runs_as_usual_and_the_report_says_so(lab, task, padding, why):
    case = lab.case()
    result = (case.step("X", "exception", task, password=padding) | case.step("b")).delay()
    run = lab.ended(result)
    assert why in run.cause.notes[0]
    store = lab.app.failwell_context.store
    assert b"private" not in b"".join(store.blobs(run.id, list(store.load(run.id).blobs)).values())
    with pytest.raises(failwell.CannotResume, match=why):
        lab.resume(result)
    assert lab.resume(result, done={case.id("X"): "by hand"}).get(timeout=30) == "b(by hand)"


def test_a_successful_run_keeps_no_message(lab):
    case = lab.case()
    run = lab.ended(chord(case.steps("ab"), case.step("c")).delay())
    assert lab.app.failwell_context.store.load(run.id).blobs == set()


@pytest.mark.parametrize("how", ["starmap", "signature", "too few", "long"])
def test_secrets_stay_out_wherever_they_travel(lab, how):
    login, add = lab.app.tasks["lab.login"], lab.app.tasks["lab.add"]
    send = {
        "starmap": lambda: login.starmap([("ada", "hunter2-secret")]).delay(),
        "signature": lambda: add.delay(login.s("ada", "hunter2-secret"), 1),
        "too few": lambda: lab.app.send_task("lab.login", ["hunter2-secret"]),
        "long": lambda: login.apply_async(("ada", "hunter2-secret" * 200), kwargsrepr="{x}"),
    }[how]
    run = lab.ended(send())
    assert run.state == "failed"
    assert "hunter2" not in everything(run)


def test_an_id_that_many_runs_have_used_means_the_newest(lab):
    cases = [lab.case() for _ in range(30)]
    nightly = cases[0].id("nightly")
    for case in cases:
        case.step("X", "exception").set(task_id=nightly).delay()
        lab.seen(
            nightly, lambda run, case=case: run.ended and f"'{case.name}'" in run.steps[0].arguments
        )
    cases[-1].mend()
    lab.resume(nightly)
    cases[-1].wait("done")
    assert [len(case.events("start")) for case in cases] == [1] * 29 + [2]


def test_the_stored_traceback_has_only_two_frames_of_failwell(lab):
    result = lab.case().step("X", "exception").delay()
    lab.ended(result)
    assert result.traceback.count("/failwell/") == 2
