"""The journal stays within its bounds."""

import os
import sys
import uuid
from datetime import timedelta

import pytest
import redis
from celery import Celery

from failwell.context import AppContext
from failwell.core import records
from failwell.retention import pruner as pruning
from failwell.store.interface import Change
from lab import Lab
from support import Redis, wait_for
from support.journals import KINDS, Place, claim, close, end, ids, next_millisecond

MB = 1024**2


@pytest.fixture(autouse=True)
def one_pruning_does_it_all(monkeypatch):
    """Otherwise a busy machine leaves part of the work to the next."""
    monkeypatch.setattr(pruning, "PATIENCE", 3600)


def pruner(store, **settings):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update({f"failwell_{name}": value for name, value in settings.items()})
    context = AppContext.of(app)
    return lambda: pruning.prune(context, store)


def fill(store, *states):
    for number, state in enumerate(states):
        next_millisecond(store)
        end(store, f"{state}{number}", state)


def kept(store):
    return ids(store.tagged(["all"], limit=10_000))[::-1]


@pytest.fixture(params=KINDS)
def store(request):
    with Place(request, request.param) as place:
        yield place.store


@pytest.fixture
def on_redis(request):
    with Place(request, "redis") as place:
        yield place


def test_the_latest_successes_are_kept_without_a_warning(store, caplog, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    fill(store, "failed", *["succeeded"] * 7)
    pruner(store, keep_succeeded=2)()
    assert (kept(store), caplog.text) == (["failed0", "succeeded6", "succeeded7"], "")


def test_ages(store, caplog):
    fill(store, "succeeded", "failed", "partial", "cancelled", "stopped")
    store.claim(claim("running"))
    forever = {"keep_unsuccessful": sys.maxsize, "keep_unsuccessful_for": timedelta.max}
    pruner(store, keep_succeeded=sys.maxsize, keep_silent_for="9999999999w", **forever)()
    assert len(kept(store)) == 6
    pruner(store, keep_succeeded_for=0)()
    assert store.count(["all", "state:succeeded"]) == [[5], [0]]
    pruner(store, keep_unsuccessful_for=0)()
    assert (kept(store), caplog.text) == (["running"], "")


def dismiss(store, run):
    store.update(run, Change(causes={}, fields={"dismissed": "{}"}))


def test_the_cap_takes_failed_runs_last_and_with_an_error(store, caplog):
    fill(store, "failed", "cancelled", "failed", "stopped", "partial", "failed", "failed")
    dismiss(store, "failed5")
    gone = []
    for cap in range(6, 0, -1):
        before = kept(store)
        pruner(store, keep_unsuccessful=cap)()
        gone += set(before) - set(kept(store))
        if cap == 3:
            assert [record.levelname for record in caplog.records] == ["WARNING"] * 3
    assert gone == ["failed5", "stopped3", "cancelled1", "partial4", "failed0", "failed2"]
    assert (caplog.records[-1].levelname, store.losses().runs) == ("ERROR", 2)
    assert "failwell_keep_unsuccessful" in caplog.records[-1].message


def test_a_dismissed_run_that_has_failed_again_counts_as_failed(store):
    fill(store, "stopped", "failed")
    dismiss(store, "failed1")
    store.update("failed1", Change(state="running"))
    store.update("failed1", Change(state="failed", fields={"dismissed": None}))
    pruner(store, keep_unsuccessful=1)()
    assert kept(store) == ["failed1"]


def test_a_journal_that_stays_full_does_not_fill_the_log(on_redis, caplog):
    prune = pruner(on_redis.store, keep_unsuccessful=0)
    for run in "abc":
        end(on_redis.store, run)
        prune()
    assert (kept(on_redis.store), len(caplog.records)) == ([], 1)


def test_whole_runs_go_in_order_and_the_newest_failure_never(on_redis, caplog):
    store = on_redis.store
    states = ["failed", "cancelled", "failed", "stopped", "failed", "failed"]
    for number, state in enumerate(states):
        next_millisecond(store)
        end(store, f"{state}{number}", state, message=os.urandom(100_000))
    end(store, "succeeded6", "succeeded")
    dismiss(store, "failed4")
    gone = []
    for budget in range(1100, 0, -50):
        before = kept(store)
        pruner(store, max_bytes=f"{budget}KB")()
        gone += set(before) - set(kept(store))
        assert all(store.blobs(run, ["m:a"]) for run in kept(store) if run != "succeeded6")
    assert gone == ["succeeded6", "failed4", "stopped3", "cancelled1", "failed0", "failed2"]
    assert "dropped 1 failed run" in caplog.text


def test_running_steps_large_messages_cost_no_failed_run(on_redis):
    fill(on_redis.store, "failed", "failed")
    on_redis.store.claim(claim("large", blobs={"m:a": bytes(2 * MB)}))
    pruner(on_redis.store, max_bytes="1MB")()
    assert len(kept(on_redis.store)) == 3
    assert on_redis.store.load("large").blobs == {"m:a"}


def test_small_running_runs_are_counted_and_bounded(on_redis, caplog):
    store = on_redis.store
    fill(store, "failed", "failed")
    first = {"task": "t", "blobs": {"m:a": bytes(800)}, "ids": ["step"], "tags": ["task:t"]}
    for run in map(str, range(400)):
        store.claim(claim(run, **first))
        store.close(close(run, children="b", count="succeeded t"))
    store.claim(claim("busy", **first))
    store.claim(claim("handled", fields={"h:1": "{}"}, **first))
    store.close(close("handled", children="b"))
    store.claim(claim("forked", **first))
    store.close(close("forked", children="bc"))
    assert store.usage().bytes > 800_000
    pruner(store, max_bytes="400KB")()
    assert 200 * 1024 < store.usage().bytes <= 400 * 1024
    assert {"failed0", "failed1", "busy", "handled", "forked", "0"} <= set(kept(store))
    assert "waiting runs, which still go on" in caplog.text
    # What has run is still refused, and what has not is not.
    assert store.load("399") is None
    assert not store.claim(claim("399", owner="boot.2", **first)).granted
    assert store.claim(claim("399", "b", sender="a:0", blobs={"m:b": b"x"})).granted


def test_successes_do_not_push_out_messages(on_redis, caplog):
    fill(on_redis.store, "failed", *["succeeded"] * 100)
    pruner(on_redis.store, max_bytes="100KB")()
    assert on_redis.store.usage().bytes <= 100 * 1024
    assert (on_redis.store.load("failed0").blobs, caplog.text) == ({"m:a"}, "")


def memory(client):
    """What Redis has allocated for data."""
    buffers = sum(int(one["tot-mem"]) for one in client.client_list())
    return client.info("memory")["used_memory"] - buffers


def fail_like_a_chain(store, message_size):
    run, steps = str(uuid.uuid4()), [str(uuid.uuid4()) for _ in range(3)]
    step_states = [os.urandom(8).hex() for _ in steps]
    for number, step_key in enumerate(step_states):
        start = claim(
            run, step_key, blobs={f"m:{step_key}": os.urandom(message_size)}, task="shop.pay"
        )
        finish = close(run, step_key, children=step_states[number + 1 : number + 2])
        finish.record += " " * 150
        if number == 0:
            start.ids, start.tags, start.fields = steps, ["task:shop.pay"], {"p:x": " " * 300}
        if number == 2:
            finish.finish_by, finish.keep_message = records.FINISH, True
            finish.record += " " * 1000
        store.claim(start)
        store.close(finish)
    store.update(run, Change(state="failed", summary=" " * 250, due=-1, causes={"boom": "{}"}))


@pytest.mark.parametrize(("runs", "message_size"), [(1300, 900), (300, 21_000), (40, 270_000)])
def test_a_tenth_of_maxmemory_in_real_bytes(request, runs, message_size):
    with Redis(["--maxmemory", "40mb"]) as server, redis.Redis.from_url(server.url) as client:
        context = AppContext.of(Celery(broker=server.url, set_as_current=False))
        store = context.store
        request.addfinalizer(context.journal.disconnect)
        # Scripts and each command's statistics take memory when they are first used.
        fail_like_a_chain(store, 1)
        pruner(store, max_bytes=0)()
        pruning.prune(context, store)
        empty = memory(client)
        for _ in range(runs):
            fail_like_a_chain(store, message_size)
        pruning.prune(context, store)
        real = memory(client) - empty
        assert 2 * MB < real < 4 * MB
        assert store.usage().bytes > 0.95 * real


@pytest.mark.expects_log("The journal dropped ")
@pytest.mark.worker
def test_a_worker_prunes(redis_server):
    bounds = {"failwell_keep_succeeded": 2, "failwell_max_bytes": "1MB"}
    with Lab(redis_server.fresh(), None, **bounds) as lab:
        worker, case, store = lab.worker(), lab.case(), AppContext.of(lab.app).store
        for number in range(5):
            case.step(f"good{number}").delay()
        case.wait("done", 5)
        wait_for(lambda: store.count(["state:succeeded", "all"]) == [[2], [2]])
        for number in range(10):
            lab.ended(case.step(f"bad{number}", "exception", padding="x" * 200_000).delay())
        wait_for(lambda: store.usage().bytes < MB and "no longer be resumed" in worker.log())
        [[failed]] = store.count(["state:failed"])
        assert 0 < failed < 5
