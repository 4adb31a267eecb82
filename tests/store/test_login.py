"""The journal connects however the app does."""

import shutil
from contextlib import ExitStack

import psycopg
import pytest
import sqlalchemy as sa
from celery import Celery
from celery.app.defaults import NAMESPACES

from apps.django_results import run_cases
from failwell.context import AppContext
from failwell.errors import JournalUnavailable
from failwell.maintenance.heartbeat import Heartbeat
from support import PgBouncer, Postgres, wait_for
from support.journals import claim, location_of, run_sql
from support.programs import make_certificate


@pytest.fixture(scope="module")
def server():
    """It has TLS, and asks for the password of a user whose name says so."""
    with Postgres() as server:
        for file in make_certificate(server.folder):
            shutil.chown(file, server.folder.stat().st_uid)
        rules = server.folder / "data/pg_hba.conf"
        asked = "host all secret_app,secret_django all scram-sha-256\n"
        rules.write_text(asked + rules.read_text())
        files = {"ssl_cert_file": "../cert.pem", "ssl_key_file": "../key.pem", "ssl": "on"}
        for name, value in files.items():
            run_sql(server.url, f"ALTER SYSTEM SET {name} = '{value}'")
        run_sql(server.url, "CREATE ROLE shop LOGIN; CREATE ROLE secret_app LOGIN SUPERUSER")
        server.restart()
        yield server


@pytest.fixture
def context_of():
    with ExitStack() as stack:

        def make(url, **settings):
            app = stack.enter_context(Celery("shop", broker="memory://", set_as_current=False))
            app.conf.update(result_backend=f"db+{url}", **settings)
            app.conf.database_create_tables_at_setup = False
            context = AppContext.of(app)
            if context.journal:
                stack.callback(context.journal.disconnect)
            return context

        yield make
    # Celery keeps the schemas on its classes.
    assert Celery(backend="db+sqlite://", set_as_current=False).backend


def schemas_in(url):
    return run_sql(url, "SELECT schemaname FROM pg_tables WHERE tablename = 'failwell_runs'")


def with_events(**listeners):
    def callback(engine):
        for name, listener in listeners.items():
            sa.event.listen(engine, name, listener)

    return {"database_engine_callback": callback}


def needs_engine_callback():
    if "engine_callback" not in NAMESPACES["database"]:
        pytest.skip("This Celery has no database_engine_callback")


def test_django(server, mysql_server):
    certificate = str(server.folder / "cert.pem")
    databases = {"DJANGO_LAB_DATABASE": server.fresh(), "MYSQL_DATABASE": mysql_server.fresh()}
    run_cases("login", **databases, ROOT_CERTIFICATE=certificate)


SCHEMAS = {"database_table_schemas": {"task": "Jobs 100%", "group": "Jobs 100%"}}


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_a_user_who_has_only_the_schema_of_the_results(server, context_of, pooled):
    url = server.fresh()
    run_sql(url, 'CREATE SCHEMA "Jobs 100%" AUTHORIZATION shop; DROP SCHEMA public')
    with ExitStack() as stack:
        own = url.replace("postgres@", "shop@")
        if pooled:
            own = stack.enter_context(PgBouncer(server, ["shop"])).through(own)
        store = context_of(own, **SCHEMAS).store
        assert store.claim(claim()).granted
        assert (store.find("run"), store.usage().bytes > 0) == (["run"], True)
        assert run_sql(own, "SHOW search_path") == [('"$user", public',)]
    assert schemas_in(url) == [("Jobs 100%",)]


def test_a_journal_outside_that_schema_stays_in_use(server, context_of):
    url = server.fresh()
    run_sql(url, 'CREATE SCHEMA "Jobs 100%"')
    older = location_of(url).open("shop", 60)
    older.claim(claim())
    older.disconnect()
    assert context_of(url, **SCHEMAS).store.find("run") == ["run"]
    assert schemas_in(url) == [("public",)]


def test_on_mysql_that_schema_is_a_database(mysql_server, context_of):
    database = sa.make_url(url := mysql_server.fresh()).database
    schemas = {"task": database}
    context_of(url.replace(database, ""), database_table_schemas=schemas).store.claim(claim())
    assert run_sql(url, "SELECT run FROM failwell_runs") == [(b"run",)]


@pytest.mark.parametrize("way", ["creator", "event"])
def test_a_password_that_only_the_app_knows_and_rotates(server, context_of, way):
    url, secret = server.fresh().replace("postgres@", "secret_app@"), {}

    def rotate(password):
        run_sql(server.url, f"ALTER ROLE secret_app PASSWORD '{password}'")
        secret["password"] = password

    if way == "event":
        needs_engine_callback()
        settings = with_events(do_connect=lambda _, __, ___, given: given.update(secret))
    else:
        plain = url.replace("+psycopg", "")
        settings = {
            "database_engine_options": {"creator": lambda: psycopg.connect(plain, **secret)}
        }
    context = context_of(url, **settings)
    for password in ("first", "second"):
        rotate(password)
        context.store.disconnect()
        assert context.store.claim(claim(password)).granted


def test_the_heartbeats_own_process_learns_a_new_password(server, context_of):
    url, secret = server.fresh().replace("postgres@", "secret_app@"), {"password": "first"}
    plain = url.replace("+psycopg", "")
    options = {"creator": lambda: psycopg.connect(plain, **secret)}
    run_sql(server.url, "ALTER ROLE secret_app PASSWORD 'first'")
    context = context_of(url, database_engine_options=options)
    context.store.now()
    secret["password"] = "second"
    run_sql(server.url, "ALTER ROLE secret_app PASSWORD 'second'")
    heartbeat = Heartbeat(context.journal.location, "shop", "boot", {}, 3)
    with heartbeat.spawn_helper() as helper:
        context.store.disconnect()
        assert context.store.workers() == {}
        heartbeat.note({}, helper)
        wait_for(context.store.workers, 30, "a beat")


def test_no_tables_are_made_before_the_app_has_shown_where(server, context_of):
    url, ready = server.fresh(), []

    def creator():
        if not ready:
            raise RuntimeError("the vault is sealed")
        connection = psycopg.connect(url.replace("+psycopg", ""), autocommit=True)
        connection.execute("SET search_path = own")
        return connection

    run_sql(url, "CREATE SCHEMA own")
    store = context_of(url, database_engine_options={"creator": creator}).store
    with pytest.raises(JournalUnavailable, match=r"the app cannot connect.*vault is sealed"):
        store.now()
    ready.append(True)
    assert store.claim(claim()).granted
    assert schemas_in(url) == [("own",)]


def test_a_creator_with_no_url_is_said_to_give_no_journal(context_of, caplog):
    options = {"creator": lambda: pytest.fail("It connected")}
    assert context_of("postgresql+psycopg://", database_engine_options=options).journal is None
    assert "needs a URL that names the database" in caplog.text


def test_no_connection_comes_from_the_pool_of_the_apps_driver(mysql_server, context_of):
    """With these, MySQL's and MariaDB's own drivers share one pool. PyMySQL refuses them."""
    options = {"connect_args": {"pool_name": "app", "pool_size": 1}}
    context = context_of(mysql_server.fresh(), database_engine_options=options)
    assert context.store.claim(claim()).granted
    assert not context.journal.location.login.doubt


def test_the_password_is_not_among_the_variables_that_sentry_would_show(server, context_of):
    run_sql(server.url, "ALTER ROLE secret_app PASSWORD 'hunter2'")
    context = context_of(server.fresh().replace("postgres@", "secret_app:hunter2@"))
    context.store.now()
    login = context.journal.location.login
    assert login.way.options["password"] == "hunter2"
    assert "hunter2" not in repr([login, login.way])


@pytest.mark.parametrize(
    ("option", "cause"), [("ssl-mode=REQUIRED", "ssl-mode"), ("ssl_ca=gone.pem", "FileNotFound")]
)
def test_an_option_that_the_driver_cannot_use_is_an_outage(mysql_server, option, cause):
    store = location_of(f"{mysql_server.url.partition('?')[0]}?{option}").open("shop", 60)
    with pytest.raises(JournalUnavailable, match=cause):
        store.now()
    store.disconnect()
