"""One bad record never stops a listing, the rescuer, the pruning or a worker."""

import json

import pytest

from failwell.core.report.assemble import assemble
from failwell.store.interface import Change
from support.journals import HOUR, KINDS, Place, claim, close, end, ids

GARBAGE = ["", "garbage", "-1", "1e999", "|||||", "[]", '{"id": 1}', "[" * 5000]
FIRST_STEP = {"task": "shop.pay", "blobs": {"m:a": b"x"}}
SHARED_KEYS = [
    *("ids", "due", "leases", "workers", "held:dead", "forbidden", "causes", "counters", "usage"),
    *("scrub", "tag:all", "tag:saved", "tag:unsuccessful", "tag:state:running", "tag:state:failed"),
    *("tag:cause:boom", "tag:task:shop.pay", "tag:dismissed", "frames", "frames:used"),
]


def fill(store):
    for name in ("good", "bad"):
        end(store, name)
        store.claim(claim(f"{name}-held", owner="dead.1", lease=0, **FIRST_STEP))


def go_on(store, run):
    """As in the middle of a chain, for which Redis has scripts of their own."""
    store.close(close(run, owner="dead.1", children="b", count="succeeded shop.pay"))
    assert store.claim(claim(run, "b", owner="dead.2", lease=0, blobs={"m:b": b"x"})).granted
    assert store.blobs(run, ["m:b"]) == {"m:b": b"x"}
    assert (run, "b", "dead.2") in store.orphaned(9)


def read_everything(store):
    """Returns the runs that are listed, stranded and due."""
    for run in ("good", "bad", "good-held", "bad-held"):
        if record := store.load(run):
            report = assemble(record).run
            assert run in str(report)
            json.dumps(report.as_dict())
        store.blobs(run, ["m:a"])
        store.find(run, prefix=True)
    store.causes(), store.counters(), store.workers(), store.usage(), store.count(["all"])
    listed = ids(store.tagged(["all"])) + ids(store.tagged(["all", "cause:boom"]))
    return {*listed}, {one.run for one in store.orphaned(9)}, {*ids(store.due(9, 0))}


def assert_unharmed(store):
    listed, orphaned, due = read_everything(store)
    assert "good" in listed
    assert "good-held" in orphaned & due
    go_on(store, "bad-held")
    store.close(close("bad-held", "b", owner="dead.2"))
    store.update("bad", Change(state="failed", causes={}, fields={"a:a:0": None}))
    store.pack(0, 9)
    read_everything(store)
    store.trim("unsuccessful", 0, None, 9)
    for run in ("bad", "bad-held", "good-held"):
        store.drop(run)
    assert store.tagged(["all"]) == store.orphaned(9) == store.due(9, 0) == []
    store.beat("boot", "", 0)
    store.tidy(0)


@pytest.fixture
def on_redis(request):
    with Place(request, "redis") as place:
        fill(place.store)
        yield place


@pytest.mark.parametrize("kind", KINDS)
def test_garbage_in_a_runs_fields(request, kind):
    with Place(request, kind) as place:
        for garbage in GARBAGE:
            fill(place.store)
            for run in ("bad", "bad-held"):
                place.store.update(run, Change(fields={"p:a": "{}", "resumed": "{}"}))
                if kind == "redis":
                    client, key = place.redis(), f"{place.prefix}run:{run}"
                    names = {*client.hkeys(key)} - {b"state"}
                    client.hset(key, mapping=dict.fromkeys(names, garbage))
                else:
                    where = "WHERE space = :space AND run = :run"
                    values = {"run": run, "text": garbage}
                    place.sql(f"UPDATE failwell_entries SET value = :text {where}", **values)
                    # SQLite takes text in any column.
                    number = ":text" if kind == "sqlite" else "NULL"
                    columns = ("open", "version", "care", "created", "updated")
                    numbers = ", ".join(f"{name} = {number}" for name in columns)
                    place.sql(f"UPDATE failwell_runs SET tags = :text, {numbers} {where}", **values)
                assert assemble(place.store.load(run)).run.gaps
            assert_unharmed(place.store)


@pytest.mark.parametrize("damage", ["evicted", "wrong type", "bytes"])
@pytest.mark.parametrize("part", ["run", "saved"])
def test_a_runs_key_is_lost(on_redis, damage, part):
    client = on_redis.redis()
    for run in ("bad", "bad-held"):
        key = f"{on_redis.prefix}{part}:{run}"
        if damage == "evicted":
            client.delete(key)
        elif damage == "wrong type":
            client.set(key, "text")
        else:
            client.hset(key, mapping={b"\xff": b"\xfe", "summary": b"\xff", "t:b": b"\xff"})
    assert_unharmed(on_redis.store)
    assert on_redis.leftovers() == []


def test_evicted_runs_stop_counting_against_the_budget(on_redis):
    store, client = on_redis.store, on_redis.redis()
    for run in ("good-held", "bad-held"):
        store.drop(run)
    client.delete(*client.keys(on_redis.prefix + "run:*"))
    assert store.trim("unsuccessful", 0, None, 1) == store.trim("unsuccessful", 0, None, 1) == 1
    assert store.usage()[:2] == (0, 0)


@pytest.mark.parametrize("evicted", [True, False], ids=["evicted", "wrong type"])
def test_a_shared_key_is_lost(on_redis, evicted):
    store, client = on_redis.store, on_redis.redis()

    def damage():
        for name in SHARED_KEYS:
            client.delete(on_redis.prefix + name)
            if not evicted:
                client.rpush(on_redis.prefix + name, "a list")

    for use in (
        read_everything,
        lambda store: go_on(store, "good-held"),
        lambda store: store.drop("bad"),
        lambda store: store.tidy(0),
        lambda store: store.beat("boot", "", HOUR),
        lambda store: store.trim("unsuccessful", 0, 0, 9),
        lambda store: end(store, "new"),
    ):
        damage()
        use(store)
    assert ids(store.tagged(["unsuccessful", "cause:boom"])) == store.find("new-step") == ["new"]
    assert store.usage().bytes > 0


def test_a_total_that_is_no_number_starts_again(on_redis):
    client = on_redis.redis()
    client.hset(on_redis.prefix + "counters", "failed shop.pay", "many")
    client.hset(on_redis.prefix + "usage", mapping={"rows": "much", "budget": "?"})
    end(on_redis.store, "new")
    assert on_redis.store.counters() == {"failed shop.pay": 1}


@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
@pytest.mark.parametrize("table", ["runs", "entries", "ids"])
def test_a_runs_rows_are_lost(request, kind, table):
    with Place(request, kind) as place:
        fill(place.store)
        place.sql(f"DELETE FROM failwell_{table} WHERE space = :space AND run LIKE 'bad%'")
        assert_unharmed(place.store)
        assert place.leftovers() == []
