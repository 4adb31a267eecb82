"""Memos, alone and in one write with a run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from failwell.core.step import Start
from failwell.store.interface import Change, MemoMoved, Swap
from support.journals import HOUR, KINDS, Place, row


@pytest.fixture(params=KINDS)
def place(request):
    with Place(request, request.param) as place:
        yield place


def start(run, *memos):
    first = {"children": {"a": row("a", "queued")}, "blobs": {"m:a": b"1"}}
    return Start(run, "sender", 0, "one.0", row(run, "succeeded"), memos=memos, **first)


def test_a_memo_changes_only_from_what_it_is(place):
    store = place.store
    assert store.swap_memos([Swap("key", "a", "", "1"), Swap("key", "b", "x", "1")]) == [
        True,
        False,
    ]
    assert store.swap_memos([Swap("key", "a", "", "2"), Swap("job", "a", "", "3")]) == [False, True]
    assert [store.memo("key", "a"), store.memo("key", "b")] == ["1", ""]
    assert store.swap_memos([Swap("key", "a", "1", ""), Swap("job", "a", "3", "")]) == [True, True]
    assert place.leftovers() == []


def test_a_memo_that_is_due_is_given_to_one_caller(place):
    store = place.store
    store.swap_memos([Swap("job", name, "", name, due) for name, due in (("a", 0), ("b", HOUR))])
    assert store.due_memos("key", 9, HOUR) == {}
    with ThreadPoolExecutor(4) as threads:
        given = threads.map(lambda _: store.due_memos("job", 9, HOUR), range(4))
    assert [*filter(None, given)] == [{"a": "a"}]
    store.swap_memos([Swap("job", "b", "b", "b", 0)])
    assert store.due_memos("job", 9, HOUR) == {"b": "b"}


def test_a_run_and_its_memos_are_written_together_or_not_at_all(place):
    store = place.store
    for _ in range(2):
        store.close(start("one", Swap("key", "k", "", "one")))
    record = store.load("one")
    assert (record.head.state, record.version, record.blobs) == ("running", 1, {"m:a"})
    before, both = place.contents(), [Swap("job", "j", "", "1"), Swap("key", "k", "", "two")]
    with pytest.raises(MemoMoved):
        store.close(start("two", *both))
    with pytest.raises(MemoMoved):
        store.update("one", Change(state="failed", memos=both), 1)
    assert store.update("one", Change(memos=[Swap("key", "k", "one", "")]), 2) is None
    assert place.contents() == before


@pytest.mark.parametrize("place", ["postgres"], indirect=True)
@pytest.mark.parametrize("kinds", [(), ("key",), ("job", "key")])
def test_on_postgresql_a_start_is_one_round_trip(place, kinds):
    store, trips = place.store, []
    for run in "abc":  # The link counts the server's connections now and then.
        began, before = store.now(), store.link.run(lambda db: db.answers)
        store.close(start(run, *(Swap(kind, run, "", run, HOUR * (run > "a")) for kind in kinds)))
        trips.append(store.link.run(lambda db: db.answers) - before)
    assert min(trips) == 1
    head = store.load("c").head
    assert began <= head.created == head.updated <= store.now()
    assert store.walk(["all"], head.created, None, 1) == [(head.created, "c")]
    assert [store.due_memos(kind, 9, HOUR) for kind in kinds] == [{"a": "a"}] * len(kinds)
    assert store.due(9, HOUR) == []


def test_a_start_finds_that_one_of_its_ids_was_cancelled(place):
    place.store.forbid(["step"])
    place.store.close(replace(start("one", Swap("key", "k", "", "one")), ids=["step"]))
    assert (place.store.load("one").cancelled, place.store.memo("key", "k")) == (True, "one")
