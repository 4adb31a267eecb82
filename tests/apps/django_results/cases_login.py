"""The journal connects as Django does. ``store/test_login.py`` has prepared the servers."""

import os
from contextlib import ExitStack
from pathlib import Path

import django
import pymysql
import pytest
import sqlalchemy as sa
from celery import Celery
from django.db import connection, connections
from django.db.backends.signals import connection_created

from failwell.context import AppContext
from support.journals import claim, run_sql

URL = sa.make_url(os.environ["DJANGO_LAB_DATABASE"])
django.setup()
pymysql.install_as_MySQLdb()


def admin(statement):
    return run_sql(URL, statement)


@pytest.fixture
def store_as():
    """With the settings of the default database changed."""
    usual = connections.settings["default"]

    def make(**changes):
        connections.settings["default"] = usual | changes
        connections["default"] = connections.create_connection("default")
        app = Celery("shop", broker="memory://", backend="django-db", set_as_current=False)
        context = AppContext.of(app)
        stack.callback(context.journal.disconnect)
        return context.store

    with ExitStack() as stack:
        yield make
    connections.settings["default"] = usual
    admin("DROP SCHEMA IF EXISTS public, own CASCADE; CREATE SCHEMA public")


def tables():
    return admin("SELECT schemaname, tableowner FROM pg_tables WHERE tablename = 'failwell_runs'")


def test_assume_role(store_as):
    admin("CREATE ROLE owner; CREATE ROLE visitor LOGIN NOINHERIT IN ROLE owner")
    admin("GRANT ALL ON SCHEMA public TO owner")
    assert store_as(USER="visitor", OPTIONS={"assume_role": "owner"}).claim(claim()).granted
    assert tables() == [("public", "owner")]


def test_a_journal_that_the_login_made_before_stays_in_use(store_as):
    admin("CREATE ROLE narrow; CREATE ROLE elder LOGIN IN ROLE narrow")
    admin("GRANT ALL ON SCHEMA public TO elder; GRANT USAGE ON SCHEMA public TO narrow")
    store_as(USER="elder").claim(claim())
    assert store_as(USER="elder", OPTIONS={"assume_role": "narrow"}).find("run") == ["run"]


def test_a_receiver_that_sets_the_search_path(store_as):
    def set_path(**_):
        connection.cursor().execute("SET search_path = own")

    admin("CREATE SCHEMA own")
    connection_created.connect(set_path)
    try:
        assert store_as().claim(claim()).granted
    finally:
        connection_created.disconnect(set_path)
    assert tables() == [("own", "postgres")]


def test_a_path_as_the_root_certificate(store_as):
    options = {"sslmode": "verify-full", "sslrootcert": Path(os.environ["ROOT_CERTIFICATE"])}
    assert store_as(OPTIONS=options).claim(claim()).granted


def test_a_rotated_password(store_as):
    admin("CREATE ROLE secret_django LOGIN SUPERUSER PASSWORD 'first'")
    store = store_as(USER="secret_django", PASSWORD="first")
    store.claim(claim())
    admin("ALTER ROLE secret_django PASSWORD 'second'")
    connection.settings_dict["PASSWORD"] = "second"
    store.disconnect()
    assert store.find("run") == ["run"]


def test_mysql_with_a_rotated_password(store_as):
    url = sa.make_url(os.environ["MYSQL_DATABASE"])
    run_sql(url, "CREATE USER django IDENTIFIED BY 'first'")
    run_sql(url, f"GRANT ALL ON {url.database}.* TO django")
    place = {"ENGINE": "django.db.backends.mysql", "NAME": url.database, "PORT": url.port}
    # PyMySQL refuses the option with which another driver would lend a connection of the app's.
    store = store_as(**place, USER="django", PASSWORD="first", OPTIONS={"pool_size": 1})
    store.claim(claim())
    run_sql(url, "ALTER USER django IDENTIFIED BY 'second'")
    connection.settings_dict["PASSWORD"] = "second"
    store.disconnect()
    assert store.find("run") == ["run"]
    assert run_sql(url, "SELECT run FROM failwell_runs") == [(b"run",)]
