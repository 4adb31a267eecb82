"""Several threads or processes at one journal."""

import threading

import pytest

from failwell.core import records
from failwell.store.interface import Change
from support.journals import HOUR, KINDS, Place, claim, close, end, ids, in_processes, in_threads

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(params=KINDS)
def store(request):
    with Place(request, request.param) as place:
        place.store.now()  # So that forked processes inherit an open connection.
        yield place.store


@pytest.fixture(params=[in_threads, in_processes], ids=["threads", "processes"])
def together(request):
    return request.param


def winners(answers):
    """How many racers won each round."""
    return [sum(map(bool, round)) for round in zip(*answers, strict=True)]


def test_one_claim_one_seizure_and_one_update_win(store, together):
    runs = [f"run{number}" for number in range(10)]
    for work in (
        lambda n: [store.claim(claim(run, owner=f"boot.{n}")).granted for run in runs],
        lambda n: [store.begin_ending(run, "a", 0, f"new.{n}", HOUR).granted for run in runs],
        lambda n: [store.update(run, Change(summary=str(n)), 2) for run in runs],
    ):
        assert winners(together(work, 4)) == [1] * 10


def test_the_last_member_to_close_finishes_the_run(store, together):
    members = [f"m{number}" for number in range(60)]
    store.claim(claim())
    store.close(close(children=members, finish_by=records.FINISH))

    def work(number):
        finishes = 0
        for step_key in members[number::6]:
            store.claim(
                claim(step_key=step_key, blobs={f"m:{step_key}": b"x"}, tags=[f"task:{number}"])
            )
            finishes += store.close(close(step_key=step_key, count="succeeded t"))
        return finishes

    assert sum(together(work, 6)) == 1
    record = store.load("run")
    assert (record.open, record.version, record.blobs, len(record.tags)) == (False, 122, set(), 6)
    assert store.counters() == {"succeeded t": 60}


def test_a_cause_opens_once(store, together):
    def work(number):
        return [end(store, f"run{number}-{cause}", cause=cause) for cause in "abcdefgh"]

    assert winners(together(work, 4)) == [1] * 8


def test_sweepers_and_pruners_share_the_work(store, together):
    for number in range(30):
        end(store, f"run{number}")
        store.update(f"run{number}", Change(due=0))
    swept = together(lambda _: [run for _ in range(30) for run in ids(store.due(2, HOUR))], 4)
    assert sorted(run for runs in swept for run in runs) == sorted(f"run{n}" for n in range(30))
    dropped = together(lambda _: sum(store.trim("unsuccessful", 10, None, 3) for _ in range(20)), 4)
    assert (sum(dropped), store.count(["all"])) == (20, [[10]])


def test_a_process_forked_in_the_middle_of_a_write_can_write(store):
    done = threading.Event()

    def keep_writing():
        while not done.is_set():
            store.beat("boot", "", HOUR)
            done.wait(0.002)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        assert in_processes(lambda n: store.claim(claim(f"run{n}")).granted, 8) == [True] * 8
    finally:
        done.set()
        writer.join()
    assert store.count(["all"]) == [[8]]


@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
def test_many_processes_create_the_tables_at_once(request, kind):
    with Place(request, kind, own=True) as place:
        in_processes(lambda number: end(place.store, f"run{number}"), 10)
        assert place.store.count(["unsuccessful"]) == [[10]]


def test_a_store_outlives_its_connections_and_its_tables(request):
    with Place(request, "postgres", own=True) as place:
        end(place.store, "one")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        place.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        assert place.store.find("one") == ["one"]
        place.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        assert end(place.store, "two") == ["boom"]
