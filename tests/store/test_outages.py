"""The breaker and the spool: what tasks meet while the journal is away."""

import base64
import inspect
import logging
import os
import shutil
import sqlite3
import stat
import tempfile
import threading
import time
from contextlib import closing, contextmanager

import pytest
import redis
import sqlalchemy as sa
from celery.exceptions import SoftTimeLimitExceeded

from failwell.core.ticket import digest
from failwell.errors import JournalUnavailable
from failwell.store import guard, spool
from failwell.store.guard import Journal
from failwell.store.interface import RELEASED, RETRIED
from support import Proxy, Redis, wait_for
from support.journals import HOUR, Place, claim, close, end, in_processes, in_threads, location_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def private_spool(tmp_path, monkeypatch):
    # Only for the spool: a shared server that starts during a test needs the real folder.
    real = tempfile.gettempdir

    def gettempdir():
        caller = inspect.currentframe().f_back.f_globals["__name__"]
        return str(tmp_path) if caller.startswith("failwell") else real()

    monkeypatch.setattr(tempfile, "gettempdir", gettempdir)


@contextmanager
def journal_at(url, namespace="shop"):
    journal = Journal(location_of(url), namespace)
    try:
        yield journal
    finally:
        journal.disconnect()


@pytest.fixture(params=["redis", "postgres"])
def proxied(request):
    server = request.getfixturevalue(f"{request.param}_server")
    with (
        Place(request, request.param) as place,
        Proxy(server) as proxy,
        journal_at(proxy.through(place.url), place.namespace) as journal,
    ):
        yield journal, proxy


def beat(store):
    store.beat("boot", "", HOUR)
    return True


def reach(journal):
    wait_for(lambda: journal.ask(beat, probe=True), what="the journal")


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def never(store):
    pytest.fail("A task waited for a journal that is known to be down")


@pytest.mark.parametrize("fault", ["freeze", "cut"])
def test_one_warning_for_each_outage(proxied, caplog, monkeypatch, fault):
    journal, proxy = proxied
    monkeypatch.setattr(guard, "PAUSE", 3600)
    for _ in range(2):
        reach(journal)
        caplog.clear()
        getattr(proxy, fault)()
        assert journal.ask(beat) is None
        assert journal.ask(never) is None
        if fault == "cut":
            assert journal.ask(beat, probe=True) is None
        [warning] = warnings(caplog)
        assert f"{journal.location.label} is unreachable" in warning
        proxy.heal()
    reach(journal)
    assert not journal.down


def test_more_callers_than_connections_all_give_up_and_recover(proxied):
    journal, proxy = proxied
    store = journal.location.open(journal.namespace, 0.3)

    def answered(_):
        try:
            return beat(store)
        except JournalUnavailable:
            return False

    wait_for(lambda: all(in_threads(answered, 12)))
    proxy.freeze()
    assert not any(in_threads(answered, 12))
    proxy.heal()
    wait_for(lambda: all(in_threads(answered, 12)))
    store.disconnect()


def test_a_write_whose_reply_was_lost_counts_once(proxied):
    journal, proxy = proxied
    write = close(count="succeeded t")
    journal.store.close(close("loads-the-script"))
    reach(journal)
    proxy.drop_replies()
    assert journal.ask(lambda store: store.close(write)) is None
    journal.keep([write])
    proxy.heal()
    journal.replay()
    assert journal.store.counters() == {"succeeded t": 1}


def test_pool_processes_share_the_breaker(redis_server, monkeypatch):
    monkeypatch.setattr(guard, "PAUSE", 3600)
    with Proxy(redis_server) as proxy, journal_at(proxy.through(redis_server.fresh())) as journal:
        proxy.cut()
        in_processes(lambda _: journal.ask(beat), 1)
        assert (journal.down, journal.ask(never)) == (True, None)


def test_a_process_with_no_heartbeat_tries_again_after_the_pause(redis_server, monkeypatch):
    monkeypatch.setattr(guard, "PAUSE", 0)
    with Proxy(redis_server) as proxy, journal_at(proxy.through(redis_server.fresh())) as journal:
        proxy.cut()
        assert journal.ask(beat) is None
        proxy.heal()
        wait_for(lambda: journal.ask(beat))


def test_a_call_that_timed_out_in_a_frozen_process_is_made_again(redis_server, monkeypatch):
    monkeypatch.setattr(guard, "FROZEN", guard.QUICK / 2)
    with Proxy(redis_server) as proxy, journal_at(proxy.through(redis_server.fresh())) as journal:
        tries = []

        def call(store):
            tries.append(store)
            if tries[1:]:
                proxy.heal()
                # With patience, so that only the first try depends on a timeout.
                return journal.store.claim(claim())
            proxy.freeze()
            return store.claim(claim())

        assert journal.ask(call).granted
        assert (len(tries), journal.down) == (2, False)


def test_a_restart_a_full_redis_and_a_replica():
    with Redis() as server, journal_at(server.url) as journal:
        store = journal.store
        end(store, "old")
        server.restart()
        assert store.find("old") == ["old"]
        with redis.Redis.from_url(server.url) as client:
            client.config_set("maxmemory", 1)
            with pytest.raises(JournalUnavailable, match="maxmemory"):
                store.claim(claim())
            assert store.trim("unsuccessful", 0, None, 9) == 1
            client.config_set("maxmemory", 0)
            client.replicaof("127.0.0.1", server.port)
            with pytest.raises(JournalUnavailable, match="read only"):
                store.claim(claim())
            assert client.keys("*run*") == []


def test_a_newer_journal_is_one_error_in_the_log(request, caplog):
    with Place(request, "redis") as place, journal_at(place.url, place.namespace) as journal:
        place.redis().set(place.prefix + "format", 2)
        assert journal.ask(beat) is journal.ask(beat, probe=True) is None
        [message] = warnings(caplog)
        assert "Upgrade failwell" in message


@pytest.mark.parametrize("bad", [{"lease": "soon"}, {"fields": {("a", "b"): "c"}}])
def test_a_record_that_cannot_be_written_is_one_warning_and_no_outage(journal, caplog, bad):
    for _ in range(3):
        assert journal.ask(lambda store: store.close(close(**bad))) is None
    [warning] = warnings(caplog)
    assert "A call to the journal failed" in warning
    assert not journal.down
    assert journal.ask(beat)


def test_a_time_limit_that_strikes_inside_a_call_reaches_the_task(journal, caplog):
    class Struck(dict):
        def items(self):
            raise SoftTimeLimitExceeded

    write = close(blobs=Struck(a=b"b"))
    with pytest.raises(SoftTimeLimitExceeded):
        journal.ask(lambda store: write.blobs.items())
    with pytest.raises(SoftTimeLimitExceeded):
        journal.keep([write])
    assert (journal.down, warnings(caplog)) == (False, [])


def test_waiting_for_another_workers_tables_is_no_outage(request):
    with Place(request, "postgres", own=True) as place:
        store = place.location.open("shop", 1)
        place.callback(store.disconnect)
        answers = []
        caller = threading.Thread(target=lambda: answers.append(beat(store)))
        with sa.create_engine(place.url, poolclass=sa.NullPool).begin() as other:
            other.exec_driver_sql(store.sql.set_up_lock)
            caller.start()
            caller.join(1.5)
            assert caller.is_alive()
        caller.join()
        assert answers == [True]


def test_a_first_connection_that_was_too_slow_still_completes(request, postgres_server):
    with Place(request, "postgres", own=True) as place, Proxy(postgres_server) as proxy:
        store = location_of(proxy.through(place.url)).open("shop", 0.1)
        proxy.freeze()
        with pytest.raises(JournalUnavailable, match="no answer"):
            store.now()
        proxy.heal()
        wait_for(lambda: place.sql("SELECT to_regclass('failwell_notes')")[0][0])
        store.disconnect()


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


def test_a_busy_sqlite_file_is_no_outage(tmp_path, caplog):
    with journal_at(f"sqlite:///{tmp_path}/j.db?timeout=100") as journal:
        caller = threading.Thread(target=reach, args=(journal,))
        with locked(tmp_path / "j.db"):
            caller.start()
            caller.join(guard.QUICK * 1.5)
        caller.join()
        assert (journal.store.workers(), warnings(caplog)) == ({"boot": ""}, [])


def test_sqlite_waits_no_longer_than_its_url_says(tmp_path, monkeypatch):
    monkeypatch.setattr("failwell.store.sql.session.SQLITE_TIMEOUT", 3600)
    with journal_at(f"sqlite:///{tmp_path}/j.db?timeout=0.01") as journal:
        beat(journal.store)
        with locked(tmp_path / "j.db"), pytest.raises(JournalUnavailable, match="locked"):
            beat(journal.store)
        assert beat(journal.store)


# The spool


@pytest.fixture
def journal(redis_server):
    with journal_at(redis_server.fresh()) as journal:
        yield journal


def spooled(tmp_path):
    return sorted(tmp_path.glob("failwell-*/*"))


def test_a_shutdown_that_releases_a_step_does_not_erase_its_ending():
    waiting = spool.Spool("a journal")
    waiting.put([claim(), close()])
    waiting.put([close(status=RELEASED)])
    assert sorted(spool.read(file)[-1].status for file in waiting.files()) == ["closed", RELEASED]


def test_any_process_replays_the_latest_writes_of_each_attempt(journal, tmp_path):
    running = claim("running", blobs={"m:a": b"\0\xff"})
    in_processes(lambda _: [journal.keep(one) for one in ([claim()], [claim(), close()])], 1)
    journal.keep([running])
    assert len(spooled(tmp_path)) == 2
    assert stat.S_IMODE(spooled(tmp_path)[0].parent.stat().st_mode) == 0o700
    other = Journal(journal.location, journal.namespace)
    other.replay()
    other.disconnect()
    assert journal.store.load("run").head.state == "succeeded"
    assert journal.store.blobs("running", ["m:a"]) == running.blobs
    assert list(tmp_path.glob("failwell-*")) == []


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("postgresql://ada:old@{}/shop", "postgresql://ada:new@{}/shop", True),
        ("postgresql://ada@{}/shop?password=old", "postgresql://ada:new@{}/shop", True),
        ("mysql://blue:old@{}/shop", "mysql://blue:new@{}/shop", True),
        ("mysql://live.ada:old@{}/shop", "mysql://staging.ada:old@{}/shop", False),
        ("redis://blue:old@{}/1", "redis://green:new@{}/1", True),
        ("postgresql://ada:old@{}/shop", "postgresql://bob:old@{}/shop", False),
        ("postgresql://ada:old@{}/shop", "postgresql://ada:old@{}/till", False),
        ("postgresql://ada@{}/shop", "postgresql://ada@{}/shop?options=-csearch_path=b", False),
    ],
)
def test_a_spool_belongs_to_its_journal_whatever_the_password(redis_server, before, after, same):
    address = f"127.0.0.1:{redis_server.port}"  # Nothing connects to it.
    with journal_at(before.format(address)) as old, journal_at(after.format(address)) as new:
        old.keep([claim()])
        assert len(new.spool.files()) == same


def test_a_spool_that_an_older_worker_named_by_the_password_is_replayed(request, tmp_path):
    with Place(request, "postgres") as place:
        url = sa.make_url(place.url)
        url = url.set(password=url.password or "dummy").render_as_string(hide_password=False)
        with journal_at(url, place.namespace) as journal:
            where = journal.location
            name = f"{where.label} {[where.url, None, None, None]}"
            spool.Spool(place.namespace, [name]).put([claim("older"), close("older")])
            folder = f"failwell-{digest(1, os.getuid(), name, place.namespace)}"
            assert [file.parent.name for file in spooled(tmp_path)] == [folder]
            journal.keep([claim("newer"), close("newer")])
            assert len({file.parent for file in spooled(tmp_path)}) == 2
            journal.replay()
            states = [journal.store.load(run).head.state for run in ("older", "newer")]
            assert (states, list(tmp_path.glob("failwell-*"))) == (["succeeded"] * 2, [])


def test_a_replay_that_meets_an_outage_loses_nothing(proxied):
    journal, proxy = proxied
    journal.keep([close()])
    proxy.cut()
    with pytest.raises(JournalUnavailable):
        journal.replay()
    proxy.heal()
    journal.replay()
    assert journal.store.find("run") == ["run"]


def test_writes_during_a_replay_are_not_lost(journal):
    done = threading.Event()

    def work(number):
        if number:
            while not done.is_set():
                journal.replay()
            return
        try:
            for run in range(150):
                journal.spool.put([close(f"run{run}")])
                done.wait(0.001)
        finally:
            done.set()

    in_threads(work, 3)
    journal.replay()
    assert journal.store.count(["all"]) == [[150]]


def test_bad_files_do_not_block_the_rest(journal, tmp_path, caplog):
    journal.keep([close("refused", lease="soon")])
    journal.keep([close()])
    folder = spooled(tmp_path)[0].parent
    for number, text in enumerate(["", "[[", "7", '[["Other", {}]]', '[["Claim", {"run": 1}]]']):
        (folder / f"0-{number}.json").write_text(text)
    journal.replay()
    assert (journal.store.find("run"), spooled(tmp_path)) == (["run"], [])
    assert "A journal write is lost" in caplog.text


def test_the_spool_is_bounded_and_takes_writes_again_once_replayed(journal, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 1024**2)
    for number in range(120):
        # Each by a process of its own, as with max_tasks_per_child=1.
        Journal(journal.location, "shop").keep([claim(f"run{number}", blobs={"m:a": bytes(9000)})])
    assert 0.9 < sum(path.stat().st_size for path in spooled(tmp_path)) / 1024**2 < 1.1
    journal.replay()
    journal.keep([claim()])
    assert len(spooled(tmp_path)) == 1


def test_a_folder_that_others_can_read_is_neither_written_nor_replayed(journal, tmp_path):
    journal.keep([claim()])
    [file] = spooled(tmp_path)
    file.parent.chmod(0o777)
    journal.keep([claim("second")])
    journal.replay()
    assert (spooled(tmp_path), journal.store.find("run")) == ([file], [])


def test_a_write_that_cannot_be_spooled_does_not_reach_the_task(journal, caplog):
    journal.keep([close(fields={("a", "b"): "c"})])
    [warning] = warnings(caplog)
    assert "A journal write is lost" in warning


@pytest.mark.parametrize("fault", ["full", "not private", "gone"])
def test_lost_writes_are_one_warning_for_the_whole_pool(journal, tmp_path, caplog, fault):
    journal.keep([claim()])
    folder = spooled(tmp_path)[0].parent
    if fault == "full":
        (folder / "full").touch()
    elif fault == "not private":
        folder.chmod(0o777)
    else:
        shutil.rmtree(tmp_path)

    def lose(number):
        journal.keep([close(f"run{number}")])
        return warnings(caplog)

    [warning] = lose(0)
    assert "A journal write is lost" in warning
    assert str(folder) in warning
    caplog.clear()
    assert in_processes(lose, 2) == [[], []]


def test_a_full_spool_still_takes_the_close_of_a_step_whose_claim_it_has(journal, tmp_path):
    journal.keep([claim()])
    (spooled(tmp_path)[0].parent / "full").touch()
    journal.keep([claim(), close()])
    journal.replay()
    assert journal.store.load("run").head.state == "succeeded"


def backdate(path, days):
    then = time.time() - days * 86400
    os.utime(path, (then, then))


def test_any_process_deletes_old_writes_even_of_a_journal_that_is_gone(journal, tmp_path, caplog):
    gone = Journal(location_of(f"sqlite:///{tmp_path}/gone.db"), "renamed")
    for owner in (gone, journal):
        owner.keep([claim("old", blobs={"m:a": b"message"})])
    for file in spooled(tmp_path):
        backdate(file, 8)
    old = spooled(tmp_path)
    journal.keep([claim("recent")])
    [recent] = set(spooled(tmp_path)) - set(old)
    backdate(recent, 6)
    not_ours = tmp_path / "failwell-notes" / "0-old.json"
    not_ours.parent.mkdir(mode=0o700)
    not_ours.touch()
    backdate(not_ours, 8)

    Journal(journal.location, "any other")
    assert spooled(tmp_path) == sorted([recent, not_ours])
    assert len(list(tmp_path.glob("failwell-*"))) == 2
    assert ["over 7 days" in warning for warning in warnings(caplog)] == [True, True]


def test_writes_grow_old_in_an_outage_that_never_ends(redis_server, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "EXPIRE_EVERY", 0, raising=False)
    with Proxy(redis_server) as proxy, journal_at(proxy.through(redis_server.fresh())) as journal:
        proxy.cut()
        journal.keep([claim()])
        backdate(spooled(tmp_path)[0], 8)
        assert journal.ask(beat, probe=True) is None
        assert spooled(tmp_path) == []


BODY = b"a card's number"


def with_body(**more):
    return claim(blobs={"m:a": BODY}, **more)


def bodies(tmp_path):
    return sum(base64.b64encode(BODY) in file.read_bytes() for file in spooled(tmp_path))


@pytest.mark.parametrize(
    "puts",
    [
        pytest.param([[with_body()], [with_body(), close()]], id="succeeded"),
        pytest.param([[claim(), close()], [with_body()]], id="claimed late by the main process"),
        pytest.param(
            [
                [with_body(), close(status=RETRIED, keep_message=True)],
                [
                    with_body(attempt_number=1, owner="boot.2"),
                    close(attempt_number=1, owner="boot.2"),
                ],
            ],
            id="succeeded on a retry",
        ),
    ],
)
def test_the_spool_keeps_no_message_of_a_step_that_succeeded(journal, tmp_path, puts):
    for writes in puts:
        journal.keep(writes)
    assert bodies(tmp_path) == 0
    journal.replay()
    assert journal.store.load("run").head.state == "succeeded"


def test_the_spool_keeps_the_message_of_a_step_that_failed(journal):
    journal.keep([with_body(), close(state="failed", keep_message=True, finish_by=1)])
    journal.replay()
    assert journal.store.blobs("run", ["m:a"]) == {"m:a": BODY}
