"""``Run.history``: who did what to a run."""

import getpass
import json
import socket
from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, group

import failwell
from apps.in_memory import build
from failwell.core.report import audit
from failwell.core.report.assemble import assemble
from failwell.core.ticket import digest
from failwell.operate import bulk
from failwell.retention import pruner
from failwell.store.interface import Change
from failwell.testing import Worker
from support.journals import KINDS, Place, end

ME = f"{getpass.getuser()}@{socket.gethostname()}"


@pytest.fixture
def shop():
    shop = build()
    with Worker(shop.app) as shop.worker:
        yield shop


def test_it_tells_each_action_in_order_and_outlives_the_success(shop):
    result = (shop.add.s(1) | shop.echo.s() | shop.crash.si()).delay()
    shop.worker.step()
    assert failwell.report(result).history == []
    failwell.cancel(result, terminate=True)
    shop.worker.drain()
    run = failwell.report(result)
    bulk.apply(shop.app.failwell_context, bulk.Action("dismiss", by="ann"), run.id)
    failwell.resume(result)
    shop.worker.drain()
    assert failwell.resume(result, done={result.id: "hunter2"}).get() == "hunter2"
    run = failwell.report(result)
    assert run.state == "succeeded"
    assert [(one.action, one.by, one.detail) for one in run.history] == [
        ("cancel", ME, "terminating its running steps"),
        ("dismiss", "ann", ""),
        ("resume", ME, ""),
        ("resume", ME, f"crash[{result.id}] was given its result by hand"),
    ]
    assert abs(run.history[-1].at - datetime.now(timezone.utc)) < timedelta(minutes=1)
    assert json.loads(json.dumps(run.as_dict()))["history"][1]["by"] == "ann"


@pytest.mark.parametrize("shape", ["task", "chain", "group"])
def test_a_cancel_that_came_before_any_worker(shop, shape):
    steps = [shop.echo.si(number) for number in range(12)]
    result = {"task": steps[0], "chain": chain(steps), "group": group(steps)}[shape].delay()
    failwell.cancel(result)
    shop.worker.drain()
    run = failwell.report(result)
    assert (run.state, [(one.action, one.by) for one in run.history]) == (
        "cancelled",
        [("cancel", ME)],
    )


def test_that_of_a_mistyped_id_is_forgotten(shop):
    shop.app.conf.update(failwell_keep_silent_for=0)
    context = shop.app.failwell_context
    assert failwell.cancel("mistyped", app=shop.app) is None
    assert ME in context.store.memo("cancel", digest("mistyped"))
    pruner.prune(context, context.store)
    assert context.store.memo("cancel", digest("mistyped")) == ""


def test_what_changes_nothing_leaves_no_entry(shop):
    result = shop.crash.delay()
    shop.worker.drain()
    assert failwell.cancel(result) is False
    with pytest.raises(failwell.CannotResume):
        failwell.resume(result, done={"another": 1})
    assert failwell.report(result).history == []


@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_the_latest_entries_and_those_made_at_once(request, kind, monkeypatch):
    monkeypatch.setattr(audit, "KEPT", 11)
    with Place(request, kind) as place:
        store = place.store
        end(store, "run")
        for number in range(13):
            store.update("run", Change(fields=audit.fields_for(store.load("run"), a=str(number))))
        seen = store.load("run")
        for detail in ("x" * 5000, "y"):
            store.update("run", Change(fields=audit.fields_for(seen, b=detail)))
        store.pack(0, 9)
        details = [one.detail for one in assemble(store.load("run")).run.history]
        assert details[:-2] == [str(number) for number in range(3, 13)]
        assert sorted(map(len, details[-2:])) == [1, audit.DETAIL_LENGTH]


def test_a_damaged_entry_costs_only_itself(shop):
    result = shop.crash.delay()
    shop.worker.drain()
    run = failwell.report(result)
    shop.app.failwell_context.store.update(run.id, Change(fields={"did:x": '{"at":"noon"}'}))
    failwell.resume(result)
    run = failwell.report(result)
    assert ([one.action for one in run.history], run.gaps) == (["resume"], True)
