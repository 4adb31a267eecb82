"""Which errors of real servers and drivers are outages, and so worth waiting out."""

import sqlite3

import pytest
import redis
import sqlalchemy.orm
from kombu import Connection, Exchange, Queue

from failwell.adapters.outages import is_outage
from support import Proxy, Redis
from support.journals import location_of
from support.ports import HOST, free_port


def raised_by(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error
    raise AssertionError("It did not raise")


def query(url, *statements):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        for statement in statements:
            connection.execute(sqlalchemy.text(statement))


@pytest.mark.parametrize(
    "name", ["OperationalError", "InterfaceError", "ConnectionError", "TimeoutError"]
)
def test_a_class_is_no_outage_for_its_name(name):
    assert not is_outage(type(name, (Exception,), {})("it will never work"))


def test_sqlite(tmp_path):
    url = f"sqlite:///{tmp_path}/db?timeout=0"
    assert not is_outage(raised_by(query, url, "SELECT * FROM missing"))
    other = sqlite3.connect(tmp_path / "db")
    other.execute("BEGIN EXCLUSIVE")
    assert is_outage(raised_by(query, url, "CREATE TABLE t (n)"))
    other.close()


def test_postgresql(postgres_server):
    url = postgres_server.fresh()
    too_large = raised_by(query, url, "SELECT array_fill(0, ARRAY[1, 1, 1, 1, 1, 1, 1])")
    assert (type(too_large).__name__, is_outage(too_large)) == ("OperationalError", False)
    assert is_outage(raised_by(query, url, "SELECT pg_terminate_backend(pg_backend_pid())"))
    assert is_outage(raised_by(query, url, "SET TRANSACTION READ ONLY", "CREATE TABLE t (n int)"))
    closed = url.replace(str(postgres_server.port), str(free_port()))
    assert is_outage(raised_by(query, closed))


@pytest.mark.parametrize(
    ("first", "away"),
    [
        ("SELECT pg_terminate_backend(pg_backend_pid())", True),
        ("SELECT set_config('statement_timeout', '1', true); SELECT pg_sleep(5)", True),
        ("SELECT * FROM missing", False),
    ],
    ids=["cut", "timed-out", "wrong"],
)
def test_a_second_query_in_a_failed_transaction_counts_as_the_first(postgres_server, first, away):
    """Celery 5.7 reads a result in that way, in case its table lacks a new column."""

    def ask_twice():
        with sqlalchemy.orm.Session(engine) as session:
            try:
                for statement in first.split(";"):
                    session.execute(sqlalchemy.text(statement))
            except sqlalchemy.exc.DatabaseError:
                session.execute(sqlalchemy.text("SELECT 1"))

    engine = sqlalchemy.create_engine(postgres_server.url, poolclass=sqlalchemy.NullPool)
    assert is_outage(raised_by(ask_twice)) is away


def test_a_silent_journal_on_postgresql(postgres_server):
    with Proxy(postgres_server) as proxy:
        store = location_of(proxy.through(postgres_server.fresh())).open("shop", 0.1)
        proxy.freeze()
        error = raised_by(store.now)
        assert ("no answer" in str(error), is_outage(error)) == (True, True)
    store.disconnect()


def test_a_broker_that_restarts_as_a_queue_is_declared():
    with Redis() as server, Connection(server.url) as connection:
        producer = connection.Producer(connection.default_channel)
        server.stop()
        policy = {"errback": lambda *_: server.start(), "interval_start": 0, "max_retries": 1}
        options = {"declare": [Queue("q", Exchange("q"), "q")], "exchange": "", "routing_key": "q"}
        try:
            producer.publish("text", retry=True, retry_policy=policy, **options)
        except Exception as error:
            failure = error
        else:  # Not every release of kombu goes on with its closed channel.
            failure = None
        assert is_outage(failure) if failure else redis.from_url(server.url).llen("q") == 1


def test_redis_as_a_broker_and_as_a_backend():
    def publish():
        with Connection(server.url) as connection, connection._reraise_as_library_errors():
            connection.Producer().publish("x", routing_key="jobs")

    with Redis() as server, redis.Redis(HOST, server.port, retry=None) as client:
        client.set("jobs", "no list")
        wrong_type = raised_by(publish)
        assert (type(wrong_type).__name__, is_outage(wrong_type)) == ("OperationalError", False)
        client.replicaof(HOST, free_port())  # As an old primary is after a failover.
        assert is_outage(raised_by(client.set, "a", 1))
        assert is_outage(raised_by(publish))
        server.kill()
        assert is_outage(raised_by(client.get, "a"))
