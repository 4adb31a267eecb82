"""tenant-schemas-celery. Each tenant has its own table of results."""

import os
import time
import uuid

import django
import pytest
from celery import chord
from django.core.management import call_command
from django.db import connection
from django.test import override_settings

django.setup()

from django_tenants.utils import schema_context

import failwell
from apps.multi_tenant.app import app, called_errback, diary, sent_errback, step
from apps.multi_tenant.models import Client
from failwell.adapters.results import results_in
from support import Worker, wait_for

IN_ACME = [{"schema": "acme", "tenant": "Client"}]


def worker(*args, **options):
    env = {"TMPDIR": os.environ["TENANTS_FOLDER"]}
    return Worker("apps.multi_tenant.app", env=env, concurrency=1, args=args, **options)


@pytest.fixture(scope="module", autouse=True)
def _project():
    with connection.schema_editor() as editor:
        editor.create_model(Client)
    call_command("migrate_schemas", shared=True, verbosity=0)
    Client(schema_name="acme").save(verbosity=0)
    with worker("-Q", "celery"):
        yield


@pytest.fixture
def case():
    return uuid.uuid4().hex


def seen(case, name):
    entries = wait_for(lambda: diary.read(case, name), what=name)
    return [{"schema": one["schema"], "tenant": one["tenant"]} for one in entries]


def ended(step_id):
    def look():
        try:
            run = failwell.report(step_id, app=app)
        except failwell.UnknownRun:
            return None
        return run.state != "running" and run

    return wait_for(look, what=f"the end of {step_id}")


def state_in(schema, step_id):
    with schema_context(schema):
        return app.AsyncResult(step_id).state


def test_a_resume_from_a_given_value_goes_on_in_the_tenants_schema(case):
    first = step.s(case=case, name="X", fault="exception").set(task_id=case)
    with schema_context("acme"):
        result = (first | step.s(case=case, name="b")).delay()
    ended(case)
    failwell.resume(case, app=app, done={case: "by hand"})
    assert seen(case, "b") == IN_ACME
    assert ended(case).state == "succeeded"
    assert [state_in("acme", one) for one in (case, result.id)] == ["SUCCESS", "SUCCESS"]
    assert (connection.schema_name, state_in("public", case)) == ("public", "PENDING")


@pytest.mark.parametrize("send", [lambda workflow: workflow.delay(), failwell.start])
def test_results_are_erased_from_the_tenants_schema(case, send):
    header = [step.s(case=case, name=name).set(task_id=case + name) for name in "ab"]
    with schema_context("acme"):
        send(chord(header, step.s(case=case, name="c").set(task_id=case + "c")))
    run = ended(case + "a")
    assert {state_in("acme", case + name) for name in "abc"} == {"SUCCESS"}
    failwell.forget(run.id, app=app)
    assert {state_in("acme", case + name) for name in "abc"} == {"PENDING"}


@pytest.mark.expects_log("is lost")
@pytest.mark.parametrize("what_dies", ["process", "worker"])
def test_what_follows_a_lost_step_is_in_the_tenants_schema(case, what_dies):
    fault, queue = ("kill_child", "celery") if what_dies == "process" else ("hang", "doomed")
    lost = step.s(case=case, name="X", fault=fault).set(task_id=case, queue=queue)
    lost.link_error(called_errback.s(case=case))
    lost.link_error(sent_errback.s())
    with schema_context("acme"):
        failwell.on_end(lost, step.s(case=case, name="on_end")).delay()
    if what_dies == "worker":
        with worker("-Q", "doomed", pool="solo"):
            seen(case, "X")
    assert ended(case).cause.state == "lost"
    for name in ("called errback", "sent errback", "on_failure", "on_end"):
        assert (name, seen(case, name)) == (name, IN_ACME)
    assert (state_in("acme", case), state_in("public", case)) == ("FAILURE", "PENDING")


@pytest.mark.parametrize("schema", ["public", "acme"])
def test_a_death_just_after_a_success_is_a_success(case, schema):
    dies = step.s(case=case, name="X").set(task_id=f"{case}-dies")
    with schema_context(schema):
        result = dies.on_error(called_errback.s(case=case)).delay()
    assert (ended(result.id).state, state_in(schema, result.id)) == ("succeeded", "SUCCESS")
    assert diary.read(case, "called errback") == []


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Asia/Tokyo"])
def test_a_results_time_is_local(case, zone):
    with override_settings(TIME_ZONE=zone):
        before = int(time.time() * 1000)
        app.backend.store_result(case, 1, "SUCCESS")
        stored = results_in(app.backend).read(case)
        assert stored.stored_since(before)
        assert not stored.stored_since(before + 600_000)


def test_a_loss_never_replaces_a_success(case):
    app.backend.store_result(case, "kept", "SUCCESS")
    first = step.s(case=case, name="X", fault="kill_child")
    result = (first | step.s(case=case, name="b").set(task_id=case)).delay()
    assert (ended(result.parent.id).state, state_in("public", case)) == ("failed", "SUCCESS")
