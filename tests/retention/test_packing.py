"""A packed run reads and changes as before."""

import json
import os
from dataclasses import replace

import pytest
from celery import Celery

from failwell.context import AppContext
from failwell.core.records import FINISH, StepState
from failwell.retention import eviction, pruner
from failwell.store.interface import Change
from support.journals import HOUR, Place, claim, close, next_millisecond

FRAMES = "".join(f'  File "/app/{n}.py", line {n}, in f\n    call("{n}\\n")\n' for n in range(15))


@pytest.fixture
def place(request):
    with Place(request, "redis") as place:
        yield place


def fail(store, run, message=b"\0\xff", task="shop.pay", why="it broke"):
    trace = f"Traceback (most recent call last):\n{FRAMES}ValueError: {why}\n"
    about = {"ids": [f"{run}-step"], "tags": [f"task:{task}"], "fields": {"parent": "zoë\n"}}
    store.claim(claim(run, blobs={"m:a": message}, task=task, **about))
    ending = close(run, state="failed", finish_by=FINISH, keep_message=True)
    ending.record = json.dumps({"error": {"traceback": trace}})
    store.close(ending)
    summary = json.dumps({"message": why})
    store.update(run, Change(state="failed", summary=summary, due=-1, causes={"boom": "{}"}))


def seen(store, run):
    record = store.load(run)
    listed = store.tagged([*record.tags, "state:failed"])
    whole = replace(record, now=0, tags=sorted(record.tags))
    return whole, store.blobs(run, ["m:a", "m:none"]), listed, store.find(f"{run}-step")


@pytest.mark.parametrize(
    "unusual",
    [
        {},
        {"message": os.urandom(9000)},
        {"message": bytes(99_000)},
        {"task": "t" * 90},
        {"why": os.urandom(900).hex()},
    ],
    ids=["small", "large", "larger", "long name", "long summary"],
)
def test_packing_changes_nothing_but_the_size(place, unusual):
    store, other = place.store, place.open()
    fail(store, "run", **unusual)
    before, size = seen(store, "run"), store.usage().bytes
    assert (store.pack(0, 9), store.pack(0, 9)) == (1, 0)
    assert other.blobs("run", ["m:a"]) == before[1]
    assert seen(store, "run") == before
    assert unusual or store.usage().bytes < size / 2
    assert not other.claim(claim(owner="late.1")).granted
    assert seen(other, "run") == before
    store.pack(0, 9)
    store.update(
        "run",
        Change(state="running", step_states={"a": StepState(1)}, finish_by=0),
        before[0].version,
    )
    assert store.blobs("run", ["m:a"]) == before[1]
    store.close(close(attempt_number=1))
    assert store.load("run").blobs == set()
    fail(store, "packed", **unusual)
    store.pack(0, 9)
    assert store.trim("all", 0, None, 9) == 2
    store.beat("boot", "", 0)
    store.tidy(0)
    assert (place.leftovers(), store.usage().bytes) == ([], 0)


def test_runs_share_their_frames_for_as_long_as_one_needs_them(place):
    store, client = place.store, place.redis()
    for run in ("one", "two"):
        next_millisecond(store)
        fail(store, run, why=f"order {run}")
        store.pack(0, 9)
    store.drop("one")
    store.tidy(0)
    assert client.hlen(place.prefix + "frames") == 1
    assert f"{FRAMES}ValueError: order two" in store.load("two").get("a:a:0")["error"]["traceback"]
    # Without them, only they are missing.
    client.delete(place.prefix + "frames")
    assert "ValueError: order two" in store.load("two").get("a:a:0")["error"]["traceback"]
    assert store.blobs("two", ["m:a"])


def test_a_damaged_pack_is_a_damaged_run(place):
    fail(place.store, "run")
    place.store.pack(0, 9)
    place.redis().hset(place.prefix + "run:run", "z:1", "garbage")
    assert place.store.load("run").damaged
    assert not place.store.claim(claim(owner="late.1")).granted
    assert place.store.drop("run")


def test_nothing_is_packed_while_an_older_worker_lives(place, monkeypatch):
    monkeypatch.setattr(pruner, "PACK_AFTER", 0)
    store, context = place.store, AppContext.of(Celery(broker="memory://", set_as_current=False))
    fail(store, "run")
    store.beat("new", '{"name": "new", "presence": true}', HOUR)
    for lease, unpacked in ((HOUR, 1), (0, 0)):
        store.beat("old", '{"name": "old"}', lease)
        pruner.prune(context, store)
        assert store.count(["saved"]) == [[unpacked]]


def test_runs_that_end_while_room_is_made_are_packed_before_any_is_lost(place, monkeypatch):
    store, other = place.store, place.open()
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.failwell_max_bytes = "300KB"
    for number in range(60):
        fail(store, f"early{number}")
    pack = store.pack

    def pack_as_more_end(*args):
        monkeypatch.undo()
        packed = pack(*args)
        for number in range(60):
            fail(other, f"late{number}")
        assert other.usage().bytes > 300 * 1024
        return packed

    monkeypatch.setattr(store, "pack", pack_as_more_end)
    eviction.make_room(AppContext.of(app), store)
    assert store.count(["state:failed"]) == [[120]]
