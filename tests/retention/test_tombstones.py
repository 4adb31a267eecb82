"""A late copy of a message is refused, whatever has been pruned; and nothing else is."""

import json
import time
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery

from failwell.context import AppContext
from failwell.core.records import RETURNABLE
from failwell.retention import pruner
from failwell.store.interface import RETRIED, Change
from support.journals import HOUR, KINDS, Place, claim, close, end

DAY = 24 * HOUR
FIRST_STEP = {"task": "t", "blobs": {"m:a": b"x"}, "ids": ["step"], "tags": ["task:t"]}


@pytest.fixture(params=KINDS)
def store(request):
    with Place(request, request.param) as place:
        yield place.store


def site_with(**settings):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update({"failwell_keep_succeeded": 0, "failwell_keep_unsuccessful_for": 0} | settings)
    return AppContext.of(app)


def runs(store, run="run", step_key="a", **more):
    more = more or (FIRST_STEP if step_key == "a" else {"blobs": {f"m:{step_key}": b"x"}})
    return store.claim(claim(run, step_key, owner="late.1", **more)).granted


def test_what_has_run_is_refused_and_what_has_not_is_not(store):
    end(store, "good", "succeeded")
    end(store, "bad")
    store.claim(claim("retried"))
    store.close(close("retried", status=RETRIED))
    store.close(close("retried", attempt_number=1))
    store.claim(claim("returnable"))
    store.close(close("returnable", status=RETURNABLE))
    pruner.prune(site_with(), store)
    assert store.tagged(["all"]) == []
    assert not any(runs(store, run) for run in ("good", "bad", "retried"))
    assert not runs(store, "retried", attempt_number=1)
    # Nor does a write that an outage held up bring the run back.
    store.close(close("good", children="b"))
    assert not store.begin_ending("good", "a", 0, "late.1", HOUR).granted
    assert store.tagged(["all"]) == []
    assert runs(store, "returnable")
    assert runs(store, "retried", attempt_number=2)
    # A late member makes the run again, and what had run in it is refused still.
    assert runs(store, "good", "member", task="t")
    assert not runs(store, "good", blobs={"m:a": b"x"})


def test_what_a_step_sent_after_it_was_given_up_is_refused(store):
    store.claim(claim())
    store.begin_ending("run", "a", 0, "rescuer.1", HOUR, take_from="boot.1")
    store.close(close(owner="rescuer.1"))
    pruner.prune(site_with(), store)
    assert not runs(store, step_key="b", sender="a:0")
    assert runs(store, step_key="c", sender="a:0:x")


def test_a_tombstone_lasts_as_long_as_its_message_may(store):
    end(store, "plain", "succeeded")
    eta = (datetime.now(timezone.utc) + timedelta(days=30)).isoformat()
    for run, row in (("lost", "{}"), ("eta", json.dumps({"eta": eta}))):
        store.claim(claim(run))
        store.begin_ending(run, "a", 0, "rescuer.1", HOUR, take_from="boot.1")
        store.close(replace(close(run, owner="rescuer.1"), record=row))
    pruner.prune(site_with(), store)
    end(store, "patient", "succeeded")
    pruner.prune(site_with(broker_transport_options={"visibility_timeout": 43200}), store)
    left = []
    for later in (1.9 * HOUR, 3 * HOUR, 2 * DAY, 15 * DAY, 45 * DAY):
        store.expire_tombstones(store.now() + int(later), 10**9)
        left.append(
            [run for run in ("plain", "patient", "lost", "eta") if store.tombstoned(run, "a")]
        )
    assert [len(names) for names in left] == [4, 3, 2, 1, 0]
    assert (left[2], left[3]) == (["lost", "eta"], ["eta"])
    assert store.usage().tombstones == 0


def test_tombstones_keep_to_a_share_of_the_budget(request, caplog):
    from failwell.store.interface import Tombstone

    with Place(request, "redis") as place:
        store, soon = place.store, int(time.time() * 1000) + HOUR
        store.add_tombstones([Tombstone("lost", "a", 0, soon + DAY)])
        store.add_tombstones([Tombstone(str(number), "a", 0, soon) for number in range(30_000)])
        pruner.prune(site_with(failwell_max_bytes="2MB"), store)
        client = place.redis()
        real = sum(map(client.memory_usage, client.keys(place.prefix + "tombstones:*")))
        assert real <= store.usage().tombstones <= 512 * 1024
        assert not runs(store, "lost")
        assert "tombstones early" in caplog.text


def test_each_queues_copy_still_runs_once(store):
    from failwell.core.ticket import Ticket
    from failwell.retention.tombstones import is_another_queues_copy

    store.claim(claim())
    store.close(replace(close(), record=json.dumps({"queue": "one", "start": 1})))
    pruner.prune(site_with(), store)
    ticket = Ticket("run", "a")
    for redelivered in (False, True):
        assert not is_another_queues_copy(store, ticket, "one", redelivered)
        assert is_another_queues_copy(store, ticket, "two", redelivered)


def test_a_run_is_given_up_only_as_it_was_seen(store):
    store.claim(claim())
    seen = store.load("run")
    store.update("run", Change(cancelled=True))
    assert not store.drop("run", seen)
    seen = store.load("run")
    store.close(close(children="b"))
    assert not store.drop("run", seen)
    assert store.drop("run", store.load("run"))
