"""A result's insert goes straight to the driver only where the engine would add nothing to it."""

import random
import threading
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa
from celery import Celery, states
from celery.app.task import Context
from kombu.exceptions import EncodeError

from failwell.adapters.results.sqlalchemy import SqlAlchemyResults
from support.journals import run_sql


@pytest.fixture(scope="module")
def url(postgres_server):
    return postgres_server.fresh()


@pytest.fixture
def backend_with(url):
    """A backend with one pooled connection, as in a pool process."""
    engines = []

    def make(options=None, **settings):
        app = Celery(broker="memory://", backend=f"db+{url}", set_as_current=False)
        app.conf.update(settings)
        engines.append(engine := sa.create_engine(url, pool_size=1, **options or {}))
        app.backend.ResultSession = sa.orm.sessionmaker(engine)
        app.backend.task_cls.metadata.create_all(engine)
        return app.backend, engine

    yield make
    run_sql(url, "DELETE FROM celery_taskmeta")
    for engine in engines:
        engine.dispose()


def store(backend, step_id, value=1, request=None):
    return SqlAlchemyResults(backend).store_first(step_id, value, request or Context(id=step_id))


def stored(url, table="celery_taskmeta"):
    return [task_id for (task_id,) in run_sql(url, f"SELECT task_id FROM {table} ORDER BY id")]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_any_result_makes_celerys_row_with_no_transaction(backend_with, url, serializer):
    connecting = {"connect_args": {"options": "-c TimeZone=Asia/Kolkata"}}
    backend, engine = backend_with(connecting, result_serializer=serializer, result_extended=True)
    engine.begin, pick = None, random.Random(1).choice
    values = [None, 0, "", "100% \0 é '", [], {"a": [1.5, None]}, "x" * 100_000]
    for number in range(20):
        value, name = pick(values), f"{number} %(id)s ' é"
        request = Context(args=[pick(values)], kwargs={}, task="t", hostname=pick([None, "w"]))
        request.children.extend(pick([[], [backend.app.AsyncResult("child")]]))
        backend.store_result(f"plain {name}", value, states.SUCCESS, request=request)
        assert store(backend, f"ours {name}", value, request)
        assert not store(backend, f"ours {name}", "another", request)
    found = [row._asdict() for row in run_sql(url, "SELECT * FROM celery_taskmeta ORDER BY id")]
    assert len(found) == 40
    for plain, ours in zip(found[::2], found[1::2], strict=True):
        assert ours.pop("id") == plain.pop("id") + 1
        assert ours.pop("task_id") == plain.pop("task_id").replace("plain", "ours")
        assert 0 <= (ours.pop("date_done") - plain.pop("date_done")).total_seconds() < 600
        assert ours == plain
    with engine.connect() as connection:
        assert not connection.connection.dbapi_connection.autocommit


@pytest.mark.parametrize("how", ["option", "begin", "checkout", "do_execute"])
def test_a_tenants_table_gets_the_row(backend_with, url, how):
    backend, engine = backend_with()
    run_sql(url, f"CREATE SCHEMA of_{how}")
    run_sql(url, f"CREATE TABLE of_{how}.celery_taskmeta (LIKE celery_taskmeta INCLUDING ALL)")
    run_sql(url, f"CREATE SEQUENCE of_{how}.task_id_sequence")
    if how == "option":
        engine.update_execution_options(schema_translate_map={None: "of_option"})
    enter = f"SET LOCAL search_path = of_{how}"
    listeners = {
        "begin": lambda connection: connection.connection.cursor().execute(enter),
        "checkout": lambda connection, *_: connection.execute(enter),
        "do_execute": lambda cursor, *_: cursor.execute(enter) and None,
    }
    if how in listeners:
        sa.event.listen(engine, how, listeners[how])
    assert store(backend, "a")
    assert (stored(url), stored(url, f"of_{how}.celery_taskmeta")) == ([], ["a"])


def test_a_lost_connection_is_left_to_celery_and_replaced(backend_with, url):
    backend, engine = backend_with()
    with engine.connect() as connection:
        pid = connection.scalar(sa.text("SELECT pg_backend_pid()"))
    run_sql(url, f"SELECT pg_terminate_backend({pid}, 60000)")
    results = SqlAlchemyResults(backend)
    assert [results.store_first(name, 1, Context()) for name in "ab"] == [False, True]
    assert stored(url) == ["b"]


def test_a_time_limit_leaves_no_connection_that_commits_by_itself(backend_with):
    class Interrupted(psycopg.Cursor):
        def execute(self, query, *args, **kwargs):
            if "ON CONFLICT" in query:
                raise TimeoutError
            return super().execute(query, *args, **kwargs)

    backend, engine = backend_with({"connect_args": {"cursor_factory": Interrupted}})
    with pytest.raises(TimeoutError):
        store(backend, "a")
    with engine.connect() as connection:
        assert not connection.connection.dbapi_connection.autocommit


def test_a_result_that_cannot_be_stored_raises_celerys_error(backend_with):
    """Before Celery 5.7 it is the column that pickles."""
    (backend, _), lock = backend_with(), threading.Lock()
    as_celery = partial(backend.store_result, "a", lock, states.SUCCESS)
    with pytest.raises((EncodeError, sa.exc.StatementError)) as plain:
        as_celery()
    with pytest.raises(plain.type):
        store(backend, "a", lock) or as_celery()
