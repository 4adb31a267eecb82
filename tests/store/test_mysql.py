"""What MySQL and MariaDB do differently, on a server with unhelpful defaults."""

import threading
from contextlib import ExitStack, suppress

import pymysql
import pytest
import sqlalchemy as sa
from celery import Celery

from failwell.context import AppContext
from failwell.engine import results
from failwell.errors import JournalUnavailable
from failwell.store.interface import Change, Swap, Tombstone, key
from failwell.store.locate import presence
from support import MariaDB, Proxy, wait_for
from support.journals import HOUR, Place, claim, close, end, in_processes, in_threads, location_of
from support.ports import HOST

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

PACKET = 2**20


@pytest.fixture(scope="module")
def mysql_server():
    odd = ["--default-storage-engine=MyISAM", "--transaction-isolation=SERIALIZABLE"]
    odd += ["--sql-mode=ANSI,NO_BACKSLASH_ESCAPES", "--autocommit=0", "--wait-timeout=1"]
    with MariaDB([*odd, f"--max-allowed-packet={PACKET}"]) as server:
        yield server


@pytest.fixture
def place(request):
    with Place(request, "mysql") as place:
        yield place


def sessions(server, url):
    where = f"db = '{sa.make_url(url).database}'"
    return {
        id for (id,) in server.sql(f"SELECT id FROM information_schema.processlist WHERE {where}")
    }


def outlast_idle_sessions(server):
    with pymysql.connect(host=HOST, port=server.port, user="root") as idle:
        query = f"SELECT 1 FROM information_schema.processlist WHERE id = {idle.thread_id()}"
        wait_for(lambda: not server.sql(query), what="the server to close an idle session")


@pytest.mark.parametrize(
    ("setting", "scheme"),
    [
        ("result_backend", "db+mysql+pymysql"),
        ("result_backend", "db+mariadb+pymysql"),
        ("failwell_backend", "mysql"),
        ("failwell_backend", "DB+MariaDB+asyncmy"),
    ],
)
def test_it_is_found(place, setting, scheme):
    url = place.url.replace("mysql+pymysql", scheme)
    with Celery(place.namespace, broker="memory://", set_as_current=False) as app:
        app.conf[setting] = url
        context = AppContext.of(app)
        place.callback(context.journal.disconnect)
        context.store.claim(claim())
    assert place.store.find("run") == ["run"]


def test_the_journal_stays_on_a_redis_broker_where_older_workers_keep_it(place, redis_server):
    with Celery(broker=redis_server.url, backend=f"db+{place.url}", set_as_current=False) as app:
        assert AppContext.of(app).journal.location.label == redis_server.url


def test_a_traceback_too_long_for_celerys_column_keeps_its_end_and_its_error(place):
    with Celery(backend=f"db+{place.url}", set_as_current=False) as app:
        trace = "é" * 70_000 + "the end"
        assert results.store(app.backend, results.bare_context("id"), "FAILURE", KeyError(), trace)
        stored = app.AsyncResult("id")
        assert (type(stored.result), stored.traceback[-7:]) == (KeyError, "the end")


def test_names_that_a_collation_would_confuse_stay_apart(place):
    names = ["a", "A", "a ", "á", "😀", "😁", "a\\", "a'", "%(run)s", ":run", "a\0"]
    for name in names:
        place.store.claim(claim(name, name, ids=[f"id{name}"], fields={"f": name}, task=name))
    for name in names:
        record = place.store.load(name)
        assert (place.store.find(f"id{name}"), record.fields["f"]) == ([name], name)
        assert ([*record.step_states], record.head.task) == ([name], name)
    assert place.open(place.namespace.upper()).load("a") is None


def test_the_longest_keys_fit(place):
    store, long = place.store, key("😀" * 1000)
    store.claim(claim(long, ids=[long], tags=[long]))
    store.close(close(long, count=long))
    store.add_tombstones([Tombstone(long, long, 0, 2**50)])
    assert store.swap_memos([Swap("queue", long, "", "{}")]) == [True]
    assert (store.find(long), store.count([long]), store.counters()) == ([long], [[1]], {long: 1})
    assert store.tombstoned(long, [long]) == {long}


def test_a_run_may_be_larger_than_a_packet(place):
    store, blob = place.store, bytes(range(256)) * 3500
    blobs = {f"m:{n}": blob for n in range(3)}
    fields = {f"f{n}": "é" * 20_000 for n in range(60)}
    store.claim(claim(blobs=blobs, fields=fields))
    assert store.blobs("run", [*blobs]) == blobs
    assert store.load("run").fields.items() >= fields.items()
    text = "x" * (PACKET - 2000)
    swaps = [Swap("batch", "big", "", text), Swap("batch", "big", text, "small")]
    assert [store.swap_memos([swap]) for swap in swaps] == [[True], [True]]


def test_a_value_over_a_packet_is_refused_whole_and_is_no_outage(place):
    with pytest.raises(ValueError, match="raise the database's max_allowed_packet"):
        place.store.claim(claim(blobs={"m:a": b"x" * PACKET}))
    assert place.leftovers() == []
    assert place.store.claim(claim()).granted


def test_a_swap_that_changes_nothing_still_counts(place):
    for old in ("", "same"):
        assert place.store.swap_memos([Swap("key", "k", old, "same")]) == [True]
    assert place.store.swap_memos([Swap("key", "k", "SAME ", "other")]) == [False]


def test_a_deadlock_is_no_outage(place):
    store, both = place.store, threading.Barrier(2)
    touch = "UPDATE failwell_runs SET version = version + 1 WHERE space = :space AND run = :run"
    runs, tries = ["one", "two"], []
    for run in runs:
        store.claim(claim(run))

    def cross(number):
        def work(db):
            tries.append(number)
            with db.transaction():
                db.ask(touch, {"space": place.namespace, "run": runs[number]})
                if tries.count(number) == 1:
                    both.wait(60)
                db.ask(touch, {"space": place.namespace, "run": runs[1 - number]})

        fresh = place.open()  # A connection that has been used would get a second try anyway.
        fresh.link.run(work)

    in_threads(cross, 2)
    assert len(tries) > 2
    assert [store.load(run).version for run in runs] == [3, 3]


def test_a_worker_that_freezes_in_a_transaction_loses_its_locks(place, mysql_server):
    place.store.claim(claim())
    locked, thaw = threading.Event(), threading.Event()

    def freeze(db):
        with db.transaction():
            db.ask(db.sql.lock, {"space": place.namespace, "run": "run"})
            locked.set()
            thaw.wait(60)

    def frozen():
        with suppress(JournalUnavailable):
            place.open().link.run(freeze)

    mysql_server.sql("SET GLOBAL wait_timeout = 28800")
    place.callback(mysql_server.sql, "SET GLOBAL wait_timeout = 1")
    thread = threading.Thread(target=frozen)
    thread.start()
    place.callback(thread.join)
    place.callback(thaw.set)
    assert locked.wait(60)
    assert place.store.update("run", Change(summary="written"))


def test_many_processes_create_the_tables_at_once_and_finish_a_creation_that_was_cut(request):
    with Place(request, "mysql", own=True) as place:
        in_processes(lambda number: end(place.store, f"run{number}"), 6)
        assert place.store.count(["unsuccessful"]) == [[6]]
        engines = "SELECT engine FROM information_schema.tables WHERE table_schema = database()"
        assert place.sql(engines) == [("InnoDB",)] * 5
        for cut in ("DELETE FROM failwell_notes", "DROP TABLE failwell_notes, failwell_tags"):
            place.sql(cut)
            assert place.open().claim(claim()).granted
            assert place.sql("SELECT number FROM failwell_notes WHERE kind = 'format'") == [(1,)]


def test_only_a_death_proves_a_death(place, mysql_server):
    store = place.store
    judge, frozen, dying = (presence(place.location, store, "", name) for name in "abc")
    for one in (judge, frozen, dying):
        place.callback(one.close)
        one.keep()
    outlast_idle_sessions(mysql_server)
    assert not judge.is_gone("b")
    dying.close()
    wait_for(lambda: judge.is_gone("c"))
    mysql_server.restart()
    late = presence(place.location, store, "", "d")
    place.callback(late.close)
    late.keep()
    assert not late.is_gone("b")


def test_a_silent_server_is_given_up(place, mysql_server):
    with Proxy(mysql_server) as proxy:
        store = location_of(proxy.through(place.url)).open(place.namespace, 0.5)
        place.callback(store.disconnect)

        def answered(_):
            with suppress(JournalUnavailable):
                return store.now()

        wait_for(lambda: answered(0))
        proxy.freeze()
        assert not any(in_threads(answered, 10))
        proxy.heal()
        wait_for(lambda: answered(0))


def test_connections_are_left_to_the_app_when_they_are_few(mysql_server):
    mysql_server.sql("SET GLOBAL wait_timeout = 28800")
    url = mysql_server.fresh().replace("root@", "shop@")
    mysql_server.sql("CREATE USER shop WITH MAX_USER_CONNECTIONS 30", "GRANT ALL ON *.* TO shop")
    with ExitStack() as stack:
        stack.callback(mysql_server.sql, "SET GLOBAL wait_timeout = 1")
        store = location_of(url).open("shop", 10)
        stack.callback(store.disconnect)
        store.now()
        [kept] = sessions(mysql_server, url)
        store.beat("boot", '{"slots": 20}', HOUR)
        wait_for(lambda: store.now() and kept not in sessions(mysql_server, url), 10)
