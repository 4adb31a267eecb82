"""Every store gives a search the same texts, and pages through the same runs."""

import json
from itertools import islice
from types import SimpleNamespace

import pytest

from failwell.core.records import FINISH, dump
from failwell.core.search.query import Query
from failwell.core.search.texts import Text, texts_in
from failwell.operate import browse, search
from failwell.store.interface import Change
from failwell.store.redis.calls import Calls
from support.journals import KINDS, Place, claim, close, end, next_millisecond

EVERY = browse.Filter()


@pytest.fixture(params=KINDS)
def place(request):
    with Place(request, request.param) as place:
        yield place


def write(store, run, attempts, state="failed", key=None):
    """A run with these attempts. The first has no sender."""
    fields = {"key": key} if key else {}
    for number, attempt in enumerate(attempts):
        sent = {"sender": "a:0"} if number else {}
        fields[f"a:{999 - number}:0"] = dump({"id": "x", **sent, "start": 5 + number, **attempt})
    store.claim(claim(run, fields=fields, blobs={"m:a": b"message"}))
    store.close(close(run, finish_by=FINISH, keep_message=True))
    store.update(run, Change(state=state, summary="{}", due=-1))


def ids(matches):
    return [match.place.run for match in matches]


@pytest.mark.parametrize("key", [None, "order-7", 'bü","ro\n7'])
@pytest.mark.parametrize("message", ["it broke", ",", 'ends in ",', "\\", "é\n" * 400, "x" * 30])
def test_the_texts_are_the_same_packed_or_not(place, key, message):
    error = {"type": "E", "message": message, "traceback": 'File "secret.py"'}
    items = [{"message": "first item", "traceback": "t"}, {"message": "second item"}]
    attempts = [{"args": "n=1"}, {"error": error, "args": "n=2", "markings": "s=3"}]
    write(place.store, "run", [*attempts, {"loops": {"errors": items}}], key=key)
    wanted = {Text("arguments", "n=1"), Text("arguments", "n=2"), Text("stamps", "s=3")}
    wanted |= {Text("error", text) for text in (message, "first item", "second item")}
    wanted |= {Text("key", key)} if key else set()
    for _ in ("plain", "packed"):
        own, none = map(texts_in, place.store.cuttings(["run", "no such run"]))
        assert ({one for one in own if one.text}, none) == (wanted, [])
        [listed] = browse.listed(SimpleNamespace(store=place.store), place.store.tagged(["all"]))
        assert (listed.key, listed.arguments) == (key, "n=1")
        place.store.pack(0, 9)


def test_every_step_of_a_wide_run_is_searched(place):
    write(place.store, "wide", [{"args": f"n={n}"} for n in range(900)], key="batch")
    for _ in ("plain", "packed"):
        [cuttings] = place.store.cuttings(["wide"])
        assert sum(bool(one.text) for one in texts_in(cuttings)) == 901
        assert (
            browse.listed(SimpleNamespace(store=place.store), place.store.tagged(["all"]))[0].key
            == "batch"
        )
        place.store.pack(0, 9)


def test_one_call_to_redis_reads_only_so_much(request, monkeypatch):
    with Place(request, "redis") as place:
        runs = [f"run{n}" for n in range(12)]
        for run in runs:
            write(place.store, run, [{"args": run, "error": {"traceback": "t" * 16_000}}] * 10)
        replies, call = [], Calls.run

        def noted(*args):
            replies.append(call(*args))
            return replies[-1]

        monkeypatch.setattr(Calls, "run", noted)
        assert [texts_in(one)[0].text for one in place.store.cuttings(runs)] == runs
        assert [len(json.loads(reply)) for reply in replies] == [4, 4, 4]


def test_pages_miss_nothing_even_within_one_millisecond(place):
    store, runs = place.store, [f"run{n:02}" for n in range(12)]
    for number, run in enumerate(runs):
        end(store, run, task="rare" if number in (0, 11) else "common")
    if place.kind == "redis":
        place.redis().zadd(f"{place.prefix}tag:all", dict.fromkeys(runs[1:10], 7) | {runs[0]: 6})
    else:
        place.sql("UPDATE failwell_tags SET at = 7 WHERE space = :space AND run < 'run10'")

    def walked(*tags):
        after = None
        while page := store.walk(tags, 0, after, 2):
            yield from (one.run for one in page)
            after = page[-1]

    assert [*walked("all")] == runs[::-1]
    assert [*walked("all", "task:rare")] == ["run11", "run00"]


def test_a_search_goes_on_from_a_cursor_and_says_what_matched(place):
    context, query = SimpleNamespace(store=place.store), Query("shop=1")
    for n in range(6):
        write(place.store, f"run{n}", [{"args": "other=1"}, {"args": f"shop={n % 2}"}])
        next_millisecond(place.store)
    first = [*islice(search.matches(context, EVERY, query), 2)]
    assert ids(first) == ["run5", "run3"]
    assert first[0].texts == [Text("arguments", "shop=1")]
    write(place.store, "newer", [{"args": "shop=1"}])
    assert ids(search.matches(context, EVERY, query, first[-1].place)) == ["run1"]


def test_a_run_that_ends_during_a_search_is_found_once(place, monkeypatch):
    monkeypatch.setattr(search, "_FIRST_PAGE", 1)
    store = place.store
    for run in ("oldest", "older", "newest"):
        store.claim(claim(run))
        next_millisecond(store)
    found = search.every(SimpleNamespace(store=store), EVERY, None)
    assert ids([next(found)]) == ["newest"]
    next_millisecond(store)
    store.close(close("oldest"))
    store.close(close("newest"))
    store.claim(claim("begun since"))
    assert ids(found) == ["older", "oldest"]
