"""How a worker's silence adds up across outages, on each store and a clock that the test moves."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from failwell.maintenance import liveness
from failwell.store.locate import presence
from support.journals import Place, claim, next_millisecond


@pytest.fixture(params=["redis", "postgres", "sqlite"])
def watch(request, monkeypatch):
    time = SimpleNamespace(now=0, outages=0, monotonic=lambda: time.now)
    monkeypatch.setattr(liveness, "time", time)
    with Place(request, request.param) as place, ExitStack() as stack:

        def connect(name):
            line = presence(place.location, place.store, place.namespace, name)
            stack.callback(line.close)
            line.keep()
            return line

        check = liveness.LivenessCheck(place.store, connect("watcher"), 1, lambda: time.outages)

        def stretch(leases):
            """After a long outage. Returns whether the worker is dead by its end."""
            time.now, time.outages = time.now + 100, time.outages + 1
            assert not check.dead_among(["quiet"])
            time.now += leases
            return bool(check.dead_among(["quiet"]))

        yield SimpleNamespace(stretch=stretch, store=place.store, connect=connect, kind=place.kind)


def test_silence_adds_up_and_outages_do_not_count(watch):
    watch.store.beat("quiet", "{}", 1)
    assert [watch.stretch(leases) for leases in (3, 3, 0.5, 0.5)] == [False, False, False, True]


@pytest.mark.parametrize("who", ["worker", "publisher"])
def test_a_sign_of_life_that_nobody_saw_begins_the_count_again(watch, who):
    def show_life():
        next_millisecond(watch.store)
        if who == "worker":
            watch.store.beat("quiet", "{}", 1)
        else:
            watch.store.begin_ending("run", "a", 0, "quiet.1", 1)

    watch.store.claim(claim(owner="quiet.1", lease=1))
    assert not watch.stretch(6)
    show_life()
    assert [watch.stretch(6), watch.stretch(1)] == [False, True]


def test_a_frozen_worker_has_its_whole_time_after_each_outage(watch):
    if watch.kind == "sqlite":
        pytest.skip("A process does not see its own file locks.")
    watch.connect("quiet")
    assert [watch.stretch(leases) for leases in (6, 6, 7)] == [False, False, True]
