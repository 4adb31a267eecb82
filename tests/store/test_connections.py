"""The journal leaves PostgreSQL's connections to the app when they are few."""

import multiprocessing
import os
from contextlib import ExitStack, suppress

import psycopg
import pytest
import sqlalchemy as sa

from failwell.errors import JournalUnavailable
from lab import Lab
from support import Postgres, Proxy, wait_for
from support.journals import HOUR, Place, claim, close, in_processes, in_threads, location_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def connect(url):
    return psycopg.connect(url.replace("+psycopg", ""), autocommit=True)


@pytest.fixture(scope="module")
def small_server():
    """It has 16 connections for anyone but its superuser."""
    with Postgres() as server:
        with connect(server.url) as admin:
            admin.execute("ALTER SYSTEM SET superuser_reserved_connections = 184")
        server.restart()
        yield server


def as_the_app(server, role_limit=-1, database_limit=-1):
    """A database, and a role of its own that is no superuser."""
    url = sa.make_url(server.fresh())
    name = url.database
    with connect(server.url) as admin:
        admin.execute(f"CREATE ROLE {name} LOGIN CONNECTION LIMIT {role_limit}")
        admin.execute(f"ALTER DATABASE {name} OWNER TO {name}")
        admin.execute(f"ALTER DATABASE {name} CONNECTION LIMIT {database_limit}")
    return url.set(username=name).render_as_string()


def sessions(server, url):
    with connect(server.url) as admin:
        query = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND usename IS NOT NULL"
        return {pid for (pid,) in admin.execute(query, [sa.make_url(url).database])}


@pytest.mark.worker
def test_every_result_is_stored_and_every_run_recorded(small_server, redis_server):
    settings = {"failwell_lease": "15s", "result_backend_always_retry": False}
    with Lab(redis_server.fresh(), f"db+{as_the_app(small_server)}", **settings) as lab:
        case = lab.case()
        assert case.result("none").state == "PENDING"
        for size in (8, 2):
            lab.worker(concurrency=size)
        results = [case.step(f"s{n}", gate="go").delay() for n in range(60)]
        case.wait("start", 10)
        case.open()
        case.wait("done", 60)
        wait_for(lambda: all(result.ready() for result in results), what="60 results")
        assert [result.state for result in results] == ["SUCCESS"] * 60
        assert [lab.ended(result.id).state for result in results] == ["succeeded"] * 60
        assert len(case.events("start")) == 60
        lab.app.backend.session_manager.invalidate(lab.app.backend.url)
    assert "remaining connection slots" not in small_server.log()


@pytest.mark.parametrize(
    ("limit", "side_by_side"), [("role_limit", in_processes), ("database_limit", in_threads)]
)
def test_busy_callers_need_few_of_a_limit_between_them(postgres_server, limit, side_by_side):
    url = as_the_app(postgres_server, **{limit: 14})
    store = location_of(url).open("shop", 10)

    def work(number):
        for run in range(3):
            store.claim(claim(f"{number}-{run}"))
            store.close(close(f"{number}-{run}"))

    with ExitStack() as stack:
        stack.callback(store.disconnect)
        for _ in range(10):
            stack.enter_context(connect(url))
        side_by_side(work, 8)
        assert store.count(["state:succeeded"]) == [[24]]
        wait_for(lambda: len(sessions(postgres_server, url)) == 10)


def test_a_connection_is_kept_while_there_are_plenty(request, postgres_server):
    with Place(request, "postgres", own=True) as place:
        place.store.beat("boot", '{"slots": 10}', HOUR)
        seen = {place.store.link.run(lambda db: db.connection.info.backend_pid) for _ in range(50)}
        assert len(seen) == 1
        assert seen <= sessions(postgres_server, place.url)


@pytest.mark.parametrize("who", ["the app connects", "another worker starts"])
def test_idle_connections_are_given_back_as_they_get_scarce(postgres_server, who):
    url = as_the_app(postgres_server, role_limit=30)
    idle, busy = (location_of(url).open(space, 10) for space in ("shop", "other"))
    with ExitStack() as stack:
        stack.callback(idle.disconnect)
        stack.callback(busy.disconnect)
        idle.now()
        [kept] = sessions(postgres_server, url)
        if who == "the app connects":
            for _ in range(20):
                stack.enter_context(connect(url))
        else:
            busy.beat("boot", '{"slots": 20}', HOUR)
        wait_for(lambda: busy.now() and kept not in sessions(postgres_server, url), 10)


def test_a_process_that_dies_in_its_turn_holds_nobody_up(postgres_server):
    url = as_the_app(postgres_server, role_limit=5)
    store = location_of(url).open("shop", 10)
    context = multiprocessing.get_context("fork")
    victim = context.Process(target=lambda: store.link.run(lambda db: os._exit(7)))
    victim.start()
    victim.join()
    assert victim.exitcode == 7
    assert store.claim(claim()).granted
    store.disconnect()


def test_a_frozen_server_is_still_given_up_by_those_who_wait_their_turn(postgres_server):
    with Proxy(postgres_server) as proxy:
        store = location_of(proxy.through(as_the_app(postgres_server, 5))).open("shop", 0.5)

        def answered(_):
            with suppress(JournalUnavailable):
                return store.now()

        wait_for(lambda: answered(0))
        proxy.freeze()
        assert not any(in_threads(answered, 12))
        proxy.heal()
        wait_for(lambda: all(in_threads(answered, 12)))
        store.disconnect()
