"""The journal stays within its bounds."""

import os
import sys
import uuid
from datetime import timedelta

import pytest
import redis
from celery import Celery

from failwell.actions import prune as pruning
from failwell.actions.site import Site
from failwell.journal.store import Change
from failwell.model import records
from journal_kit import KINDS, Place, claim, close, end, ids, next_millisecond
from lab import Lab
from support import Redis, wait_for

MB = 1024**2


def pruner(store, **settings):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update({f"failwell_{name}": value for name, value in settings.items()})
    site = Site.of(app)
    return lambda: pruning.prune(site, store)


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


def test_stopped_runs_go_first_with_a_warning(store, caplog):
    fill(store, "failed", "stopped", "failed", "stopped", "partial", "stopped")
    pruner(store, keep_unsuccessful=4)()
    assert kept(store) == ["failed0", "failed2", "partial4", "stopped5"]
    pruner(store, keep_unsuccessful=2)()
    assert kept(store) == ["failed2", "partial4"]
    assert caplog.text.count("dropped 2 unsuccessful runs") == 2
    assert "failwell_keep_unsuccessful" in caplog.text


def test_a_journal_that_stays_full_does_not_fill_the_log(on_redis, caplog):
    prune = pruner(on_redis.store, keep_unsuccessful=0)
    for _ in range(3):
        fill(on_redis.store, "failed")
        prune()
    assert (kept(on_redis.store), len(caplog.records)) == ([], 1)


def test_the_oldest_messages_go_before_any_record(on_redis, caplog):
    store = on_redis.store
    end(store, "good", "succeeded")
    for number in range(20):
        next_millisecond(store)
        end(store, f"run{number}", message=bytes(100_000))
    pruner(store, max_bytes="1MB")()
    has_message = [bool(store.load(f"run{number}").blobs) for number in range(20)]
    assert has_message == sorted(has_message)
    assert (len(kept(store)), 6 <= sum(has_message) <= 9) == (21, True)
    assert f"saved messages of its {20 - sum(has_message)} oldest runs" in caplog.text


def test_running_steps_large_messages_cost_no_run_its_record(on_redis):
    fill(on_redis.store, "succeeded", "failed")
    on_redis.store.claim(claim("large", blobs={"m:a": bytes(2 * MB)}))
    pruner(on_redis.store, max_bytes="1MB")()
    assert len(kept(on_redis.store)) == 3
    assert on_redis.store.load("large").blobs == {"m:a"}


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
    tokens = [os.urandom(8).hex() for _ in steps]
    for number, token in enumerate(tokens):
        start = claim(run, token, blobs={f"m:{token}": bytes(message_size)}, task="shop.pay")
        finish = close(run, token, children=tokens[number + 1 : number + 2])
        finish.row += " " * 150
        if number == 0:
            start.ids, start.tags, start.fields = steps, ["task:shop.pay"], {"p:x": " " * 300}
        if number == 2:
            finish.care, finish.keep_message = records.FINISH, True
            finish.row += " " * 1000
        store.claim(start)
        store.close(finish)
    store.update(run, Change(state="failed", summary=" " * 250, due=-1, causes={"boom": "{}"}))


@pytest.mark.parametrize(("runs", "message_size"), [(1100, 900), (300, 21_000), (40, 270_000)])
def test_a_tenth_of_maxmemory_in_real_bytes(request, runs, message_size):
    with Redis(["--maxmemory", "40mb"]) as server, redis.Redis.from_url(server.url) as client:
        site = Site.of(Celery(broker=server.url, set_as_current=False))
        store = site.store
        request.addfinalizer(site.journal.disconnect)
        # Scripts and each command's statistics take memory when they are first used.
        fail_like_a_chain(store, 1)
        pruner(store, max_bytes=0)()
        pruning.prune(site, store)
        empty = memory(client)
        for _ in range(runs):
            fail_like_a_chain(store, message_size)
        pruning.prune(site, store)
        assert 2 * MB < memory(client) - empty < 4 * MB


def test_a_burst_does_not_wait_for_the_pruning(on_redis, caplog):
    store, prune = on_redis.store, pruner(on_redis.store, max_bytes="2MB")
    prune()
    for number in range(30):
        next_millisecond(store)
        end(store, f"run{number}", message=bytes(300_000))
        assert store.usage().bytes <= 2 * MB
    assert store.load("run29").blobs == {"m:a"}
    prune()
    [[saved]] = store.count(["saved"])
    assert f"saved messages of its {30 - saved} oldest runs" in caplog.text


@pytest.mark.expects_log("The journal dropped ")
@pytest.mark.worker
def test_a_worker_prunes(redis_server):
    bounds = {"failwell_keep_succeeded": 2, "failwell_max_bytes": "1MB"}
    with Lab(redis_server.fresh(), None, **bounds) as lab:
        worker, case, store = lab.worker(), lab.case(), Site.of(lab.app).store
        for number in range(5):
            case.step(f"good{number}").delay()
        for number in range(10):
            case.step(f"bad{number}", "exception", padding="x" * 200_000).delay()
        tags = ["state:failed", "state:succeeded"]
        wait_for(lambda: store.count(tags) == [[10], [2]] and store.usage().bytes < MB)
        wait_for(lambda: "Raise failwell_max_bytes" in worker.log())
        assert 0 < store.count(["saved"])[0][0] < 5
