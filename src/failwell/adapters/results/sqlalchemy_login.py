"""A journal in the database of Celery's own backend, reached as that backend reaches it."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from celery.backends.base import Backend
from sqlalchemy import create_engine, event
from sqlalchemy.engine import make_url
from sqlalchemy.pool import NullPool

from failwell.store.locate import Location, sql_location
from failwell.store.login import CONNECT_TIMEOUT, Login, Way, unpooled


def on_mysql(backend: Backend) -> bool:
    return str(backend.url).startswith(("mysql", "mariadb"))


def journal_beside(backend: Backend) -> tuple[Location | None, str]:
    """With what is missing for one, if anything."""
    url, options, mysql = str(backend.url), backend.engine_options, on_mysql(backend)
    schema = (backend.app.conf.database_table_schemas or {}).get("task")
    if schema and mysql:  # There a schema is a database.
        url = make_url(url).set(database=schema).render_as_string(hide_password=False)
    if (mysql or "creator" in options) and not make_url(url).database:
        return None, "needs a URL that names the database. Give it one in failwell_backend."
    try:
        location = sql_location(url, dict(options.get("connect_args", {})))
    except ImportError:  # Results may use a driver that the journal cannot.
        driver, extra = ("PyMySQL", "mysql") if mysql else ("psycopg", "postgres")
        return None, f"needs {driver}. Install it with: pip install 'failwell[{extra}]'"
    if location is None or url.startswith("sqlite"):
        return location, ""
    path = {"search_path": '"' + schema.replace('"', '""') + '"'} if schema and not mysql else {}
    ask_app = partial(_way_in, backend, url, make_url(location.url).get_dialect().import_dbapi())
    return replace(location, login=Login.like(ask_app, path)), ""


def _way_in(backend: Backend, url: str, driver: object) -> Way:
    """With an engine like Celery's, whose events may give a password or change the session."""
    options = backend.engine_options
    connecting = {name: options[name] for name in ("connect_args", "creator") if name in options}
    connecting["connect_args"] = unpooled(connecting.get("connect_args", {}))
    engine = create_engine(url, poolclass=NullPool, **connecting)
    if callback := getattr(getattr(backend, "session_manager", None), "engine_callback", None):
        callback(engine)
    used: dict[str, object] = {}

    @event.listens_for(engine, "do_connect")
    def note(dialect: Any, record: object, args: object, given: dict[str, object]) -> None:
        if dialect.dbapi is driver:
            given.setdefault("connect_timeout", CONNECT_TIMEOUT)
            used.update(given)

    with closing(engine.raw_connection()) as connection:
        return Way.of(connection.dbapi_connection, used, not on_mysql(backend))
