"""The journal behind PgBouncer in transaction mode, on a database that is serializable."""

from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from failwell.core import records
from failwell.store.locate import presence
from support import PgBouncer, wait_for
from support.journals import claim, close, in_threads, location_of, run_sql


@pytest.fixture(scope="module")
def urls(postgres_server):
    """The direct one, and the one through the pooler."""
    url = postgres_server.fresh()
    database = sa.make_url(url).database
    run_sql(url, f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    with PgBouncer(postgres_server) as pooler:
        yield url, pooler.through(url)


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def open(url, worker=None):
            store = location_of(url).open("shop", 60)
            stack.callback(store.disconnect)
            if worker is None:
                return store
            line = presence(location_of(url), store, "shop", worker)
            stack.callback(line.close)
            line.keep()
            return line

        yield open


def test_steps_that_race_meet_no_outage_and_leave_nothing_in_the_sessions(urls, opened):
    store, members = opened(urls[1]), [f"m{number}" for number in range(120)]
    store.claim(claim(blobs={"c:a": b"\0%s\xff"}))
    store.close(close(children=members, finish_by=records.FINISH))

    def work(number):
        finishes = 0
        for step_key in members[number::8]:
            store.claim(claim(step_key=step_key))
            finishes += store.close(close(step_key=step_key, count="succeeded t"))
        return finishes

    assert sum(in_threads(work, 8)) == 1
    assert store.counters() == {"succeeded t": 120}
    assert store.blobs("run", ["c:a"]) == {"c:a": b"\0%s\xff"}
    assert store.link.run(lambda db: db.ask("SHOW transaction_isolation", {})) == [
        ("read committed",)
    ]
    left = """SELECT name FROM pg_prepared_statements
        UNION SELECT name FROM pg_settings WHERE source = 'session'
            AND name NOT IN ('application_name', 'client_encoding')
            AND name NOT LIKE 'transaction%'"""
    for _ in range(9):  # The pooler lends its sessions in turn.
        assert store.link.run(lambda db: db.ask(left, {})) == []


def test_a_pooled_session_proves_no_death(urls, opened):
    direct, pooled = urls
    judges = [opened(direct, "direct judge"), opened(pooled, "pooled judge")]
    opened(direct, "direct")
    opened(pooled, "pooled")
    opened(direct, "dead").close()
    wait_for(lambda: judges[0].is_gone("dead"))
    # As a pooler does with the sessions that are old or idle.
    idle = "datname = current_database() AND pid <> pg_backend_pid() AND pid NOT IN"
    locks = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND database IS NOT NULL"
    here = "(SELECT oid FROM pg_database WHERE datname = current_database())"
    assert len(run_sql(direct, f"{locks} AND database = {here}")) == 2
    run_sql(
        direct,
        f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE {idle} ({locks})",
    )
    for judge in judges:
        assert not any(judge.is_gone(name) or judge.has_left(name) for name in ("direct", "pooled"))


def test_a_limit_on_idle_sessions_does_not_end_a_frozen_workers_presence(postgres_server, opened):
    url = postgres_server.fresh()
    opened(url).now()
    run_sql(url, f"ALTER DATABASE {sa.make_url(url).database} SET idle_session_timeout = 1000")
    judge, _ = opened(url, "judge"), opened(url, "frozen")
    with sa.create_engine(
        url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT"
    ).connect() as idle:
        pid = idle.scalar(sa.text("SELECT pg_backend_pid()"))
        wait_for(lambda: not run_sql(url, f"SELECT 1 FROM pg_stat_activity WHERE pid = {pid}"))
        idle.invalidate()
    assert opened(url, "late").has_left("frozen") is judge.is_gone("frozen") is False
