"""How a silence adds up across outages and watchers, on each store and a clock that tests move."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from failwell.maintenance import liveness
from failwell.store.interface import Swap
from failwell.store.locate import presence
from failwell.store.presence import SILENCE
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

        def watcher():
            return liveness.LivenessCheck(place.store, own, 1, lambda: time.outages)

        own = connect("watcher")
        first = watcher()

        def stretch(leases, check=first):
            """After a long outage. Returns whether the worker is dead by its end."""
            time.now, time.outages = time.now + 100, time.outages + 1
            assert not check.dead_among(["quiet"])
            time.now += leases
            return bool(check.dead_among(["quiet"]))

        parts = {"stretch": stretch, "connect": connect, "watcher": watcher, "time": time}
        yield SimpleNamespace(store=place.store, kind=place.kind, **parts)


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


@pytest.mark.parametrize("stretches", [(6, 7), (6, 6, 1, 1)], ids=["unbroken", "in-all"])
def test_a_connected_worker_has_its_whole_time_again_but_not_for_ever(watch, stretches):
    if watch.kind == "sqlite":
        pytest.skip("A process does not see its own file locks.")
    watch.connect("quiet")
    *earlier, last = map(watch.stretch, stretches)
    assert (any(earlier), last) == (False, True)


def test_silence_outlives_its_watchers(watch):
    watch.store.beat("quiet", "{}", 1)
    assert [watch.stretch(leases, watch.watcher()) for leases in (3, 3, 1)] == [False, False, True]


def test_watchers_side_by_side_count_each_moment_once(watch):
    checks, dead = [watch.watcher() for _ in range(3)], set()
    while not dead:
        watch.time.now += 0.125
        checks = [*checks[1:], checks[0] if watch.time.now % 1 else watch.watcher()]
        dead = checks[0].dead_among(["quiet"])
    assert 7 < watch.time.now < 14


def test_a_beat_begins_the_count_again_though_its_lease_has_been_tidied_away(watch):
    check = watch.watcher()
    assert not watch.stretch(6, check)
    watch.store.beat("quiet", "{}", 0)
    next_millisecond(watch.store)
    watch.store.tidy(0)
    watch.time.now += 1
    assert (watch.store.lease_end("quiet"), check.dead_among(["quiet"])) == (0, set())
    assert [watch.stretch(6), watch.stretch(1)] == [False, True]


def test_tidying_its_lease_away_is_no_sign_of_life(watch):
    check = watch.watcher()
    watch.store.beat("quiet", "{}", 0)
    assert not watch.stretch(6, check)
    next_millisecond(watch.store)
    watch.store.tidy(0)
    assert (watch.store.lease_end("quiet"), check.dead_among(["quiet"])) == (0, set())
    assert watch.stretch(1, watch.watcher())


def test_a_watcher_that_was_frozen_itself_adds_nothing(watch):
    check = watch.watcher()
    assert not watch.stretch(1, check)
    watch.time.now, watch.time.outages, outages = watch.time.now + 50, None, watch.time.outages
    assert not check.dead_among(["quiet"])
    watch.time.outages = outages
    assert [watch.stretch(5), watch.stretch(1)] == [False, True]


def test_a_damaged_count_begins_again_and_old_ones_go(watch):
    damaged = Swap(SILENCE, "quiet", "", '{"watched": 99}', 60_000)
    watch.store.swap_memos([damaged, Swap(SILENCE, "long gone", "", "{}")])
    assert [watch.stretch(6), watch.stretch(1)] == [False, True]
    assert watch.store.memo(SILENCE, "long gone") == ""
