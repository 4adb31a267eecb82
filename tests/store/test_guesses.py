"""On PostgreSQL a healthy claim or close is one statement, and does what a read and a write do."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from failwell.core.records import FINISH
from failwell.store.interface import Change, Tombstone
from failwell.store.sql.session import Database
from failwell.store.sql.transaction import SqlTransaction
from support import wait_for
from support.journals import HOUR, Place, claim, close

PLAN = {"ids": ["x"], "tags": ["task:t"], "fields": {"p:a": "{}"}, "task": "t"}


@pytest.fixture
def place(request):
    with Place(request, "postgres") as place:
        place.store.now()
        yield place


def child(step_key, **more):
    more = {"sender": "a:0", "blobs": {f"m:{step_key}": b"message"}, **more}
    return claim(step_key=step_key, **more)


def fan_out(store):
    store.claim(claim(**PLAN))
    store.close(close(children="bcd", count="succeeded t"))


def test_a_healthy_step_sends_one_statement_for_each_write(place, monkeypatch):
    store, sent, text = place.store, [], Database.text
    monkeypatch.setattr(Database, "text", lambda db, one: sent.append(one) or text(db, one))
    fan_out(store)
    store.claim(child("b", ids=["y"], tags=["task:t"]))
    store.begin_ending("run", "b", 0, "boot.1", HOUR)
    store.close(close(step_key="b"))
    store.claim(child("early"))  # Before its parent's close.
    assert len([one for one in sent if "failwell_runs" in one]) == 6
    assert place.sql("SELECT open FROM failwell_runs WHERE space = :space") == [(3,)]


def test_a_statement_is_planned_once(place):
    fan_out(place.store)
    plans = "SELECT sum(generic_plans) > 1, sum(custom_plans) FROM pg_prepared_statements"
    assert place.store.link.run(lambda db: db.execute(sa.text(plans))) == [(True, 0)]


def rows(place):
    """With times to the minute, from now."""
    [(now,)] = place.sql("SELECT date_part('epoch', now()) * 1000")
    found = []
    for table in ("runs", "entries", "ids", "tags"):
        found += place.sql(f"SELECT * FROM failwell_{table} WHERE space = :space ORDER BY 2, 3")

    def plain(value):
        if isinstance(value, int) and value > now * 100:
            return value % 1000  # A revision.
        is_time = isinstance(value, int) and value > now / 2
        return round((value - now) / 600_000) if is_time else value

    return [list(map(plain, row[1:])) for row in found]


MEANWHILE = {
    "nothing": lambda store: None,
    "cancelled": lambda store: store.update("run", Change(cancelled=True)),
    "ended": lambda store: store.update("run", Change("failed")),
    "forbidden": lambda store: store.forbid(["y"]),
    "taken": lambda store: store.claim(child("b", owner="other.1")),
    "fenced": lambda store: store.update("run", Change(fields={"x:a:0": "other.1"})),
    "pruned": lambda store: store.add_tombstones([Tombstone("run", "early", 0, 2**50)]),
    "dropped": lambda store: store.drop("run"),
}


@pytest.mark.parametrize("meanwhile", MEANWHILE)
def test_a_guess_changes_no_answer_and_no_row(request, place, monkeypatch, meanwhile):
    def history(place):
        store = place.store
        fan_out(store)
        seen = [rows(place)]
        earlier = "UPDATE failwell_runs SET updated = updated - 3600000, task = ''"
        place.sql(f"{earlier} WHERE space = :space")
        MEANWHILE[meanwhile](place.open())
        seen += [store.claim(child("b", ids=["y"], task="u", finish_by=FINISH)), rows(place)]
        seen += [store.claim(child("early")), store.close(close(step_key="early"))]
        seen += [store.claim(child("c", tags=["task:new"])), rows(place)]
        for step_key in "bcd":
            seen += [store.claim(child(step_key)), store.close(close(step_key=step_key))]
        return [*seen, rows(place)]

    guessing = history(place)
    monkeypatch.setattr(SqlTransaction, "guess", lambda _: None)
    with Place(request, "postgres") as other:
        assert guessing == history(other)


def test_a_claim_that_waits_for_the_runs_row_sees_who_took_the_step(place):
    """Its statement read the step before it began to wait."""
    fan_out(place.store)
    engine = sa.create_engine(place.url, poolclass=sa.NullPool)
    waiting = """SELECT 1 FROM pg_stat_activity
        WHERE wait_event_type = 'Lock' AND datname = current_database()"""
    with ThreadPoolExecutor() as threads, engine.begin() as holder:
        lock = sa.text("SELECT 1 FROM failwell_runs WHERE space = :space FOR UPDATE")
        holder.execute(lock, {"space": place.namespace})
        claims = [threads.submit(place.open().claim, child("b", owner=f"w.{n}")) for n in "12"]
        wait_for(lambda: len(place.sql(waiting)) == 2)
    assert sorted(one.result().granted for one in claims) == [False, True]
