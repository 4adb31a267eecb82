"""Where a journal lives, and how to open it there."""

import re
import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from celery.exceptions import ImproperlyConfigured

from failwell.store.interface import Store
from failwell.store.login import Login
from failwell.store.presence import Presence

_CLIENT_OPTIONS = ("max_connections", "retry_on_timeout", "decode_responses", "hosts")
#: The options of a database's URL that prove who connects.
_SECRETS = {"password", "passwd", "passfile", "sslpassword", "sslcert", "sslkey"}
_SECRETS |= {"ssl_cert", "ssl_key", "ssl_key_password"}
#: In seconds. Long, since giving up on a slow server would close the connection.
_PRESENCE_TIMEOUT = 30
_MYSQL_DRIVERS = {
    "pymysql": "pymysql",
    "mysqldb": "MySQLdb",
    "mysqlconnector": "mysql.connector",
    "mariadbconnector": "mariadb",
}
#: The drivers that the journal can use, by SQLAlchemy's names, each with its module.
_DRIVERS = {
    "postgresql": {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "mysql": _MYSQL_DRIVERS,
    "mariadb": _MYSQL_DRIVERS,
}


class Location(Protocol):
    """Picklable, so that a helper process can reach the same journal."""

    @property
    def label(self) -> str:
        """For people: it has no password."""

    def open(self, namespace: str, timeout: float) -> Store: ...


@dataclass
class RedisLocation:
    params: dict[str, Any] = field(repr=False)
    #: The transport options, for the key prefix and for Sentinel.
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    sentinels: list[tuple[str, int]] = field(default_factory=list)
    # What ``Keyspace`` has found out: each namespace's prefix, the kind of server, and the ACL.
    prefixes: dict[str, str] = field(default_factory=dict, compare=False)
    nodes: list[tuple[str, int]] = field(default_factory=list, compare=False)
    single: bool = field(default=False, compare=False)
    has_rights: bool = field(default=False, compare=False)

    @property
    def label(self) -> str:
        params, db = self.params, self.params.get("db", 0)
        if self.sentinels:
            return f"sentinel://{self.options.get('master_name')}/{db}"
        where = (
            params.get("path") or f"{params.get('host', 'localhost')}:{params.get('port', 6379)}"
        )
        tls = "SSL" in getattr(params.get("connection_class"), "__name__", "")
        return f"{'rediss' if tls else 'redis'}://{where}/{db}"

    def pool(self, timeout: float) -> Any:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        patience: dict[str, Any] = {"socket_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
        if "path" not in self.params:
            patience["socket_connect_timeout"] = min(timeout, 3)
        params = {k: v for k, v in self.params.items() if k not in _CLIENT_OPTIONS} | patience
        if not self.sentinels:
            return redis.ConnectionPool(**params)
        sentinel = redis.Sentinel(
            self.sentinels,
            min_other_sentinels=self.options.get("min_other_sentinels", 0),
            sentinel_kwargs=(self.options.get("sentinel_kwargs") or {}) | patience,
            **params,
        )
        return sentinel.master_for(self.options.get("master_name", "")).connection_pool

    def open(self, namespace: str, timeout: float) -> Store:
        from failwell.store.redis.access.keyspace import Keyspace
        from failwell.store.redis.store import RedisStore

        return RedisStore(Keyspace(self, namespace, timeout))

    def note_single(self) -> None:
        self.single = True

    def note_rights(self) -> None:
        self.has_rights = True

    @property
    def starts(self) -> list[str]:
        """``global_keyprefix`` as it is given, and as Celery's result backend completes it."""
        given = self.options.get("global_keyprefix") or ""
        return [given] if given[-1:] in ":_-." else [given, f"{given}_"]

    def prefix(self, namespace: str, start: str = "", tagged: bool = False) -> str:
        # A colon in the namespace must not reach into another namespace's keys.
        space = namespace.replace("%", "%25").replace(":", "%3A")
        if tagged:
            space = "{" + space.replace("{", "%7B").replace("}", "%7D") + "}"
        return f"{start or self.starts[0]}failwell:{space}:"


@dataclass
class SqlLocation:
    url: str = field(repr=False)
    connect_args: Mapping[str, object] = field(default_factory=dict, repr=False)
    login: Login = field(default_factory=Login, repr=False, compare=False, kw_only=True)

    @property
    def label(self) -> str:
        from sqlalchemy import make_url

        return make_url(self.url).set(query={}).render_as_string(hide_password=True)

    def open(self, namespace: str, timeout: float) -> Store:
        from failwell.store.sql.link import SqlConnections
        from failwell.store.sql.store import SqlStore

        return SqlStore(SqlConnections(self.url, self.connect_args, timeout, self.login), namespace)


@dataclass
class DjangoSqliteLocation(SqlLocation):
    alias: str = "default"

    def locked_by_caller(self) -> bool:
        """SQLite has one writer, so the journal would wait for this thread's own transaction."""
        return bool(sys.modules["django.db"].connections[self.alias].in_atomic_block)


def presence(location: Location, store: Store, namespace: str, worker_id: str) -> Presence:
    """``store`` is the one that the location has opened."""
    if isinstance(location, RedisLocation):
        from failwell.store.redis.access.keyspace import Keyspace
        from failwell.store.redis.presence import RedisPresence

        keys = Keyspace(location, namespace, _PRESENCE_TIMEOUT, writes_runs=False)
        return RedisPresence(worker_id, keys)
    from sqlalchemy import make_url

    from failwell.store.sql.presence import MysqlPresence, PostgresPresence, SqlitePresence
    from failwell.store.sql.store import SqlStore

    assert isinstance(location, SqlLocation)
    assert isinstance(store, SqlStore)
    if not store.sql.one_writer:
        return (PostgresPresence if store.postgres else MysqlPresence)(worker_id, store)
    return SqlitePresence(
        worker_id, store, str(make_url(location.url).database).removeprefix("file:")
    )


def missing_rights(location: Location, namespace: str, timeout: float) -> list[tuple[str, str]]:
    """What the journal has to do without, each with its fix. Raises ``JournalUnavailable``."""
    if not isinstance(location, RedisLocation):
        return []
    from failwell.store.redis.access.keyspace import Keyspace

    return Keyspace(location, namespace, timeout).advice()


def identities(location: Location) -> list[str]:
    """Names a journal whatever its password; and then as older workers do. Not for showing."""
    if not isinstance(location, SqlLocation):
        return [_identity(location)]
    from sqlalchemy import make_url

    given = make_url(location.url)
    # The user stays: PostgreSQL finds the schema by it, and a proxy for MySQL the server.
    url = given.difference_update_query(_SECRETS)._replace(password=None)
    bare = location if url == given else replace(location, url=url.render_as_string())
    return [*dict.fromkeys(map(_identity, (bare, location)))]


def _identity(location: Location) -> str:
    """Differs between journals, even where their labels are alike."""
    more: list[object] = []
    if isinstance(location, RedisLocation):
        more = [sorted(location.sentinels), location.options.get("global_keyprefix")]
    elif isinstance(location, SqlLocation):
        more = [location.url, *map(location.connect_args.get, ("host", "port", "options"))]
    return f"{location.label} {more}"


def server_of(location: Location) -> tuple[str, str]:
    if isinstance(location, RedisLocation):
        if location.sentinels:
            return "sentinel", str(location.options.get("master_name"))
        params = location.params
        host, port = params.get("path") or params.get("host"), params.get("port") or 6379
    else:
        from sqlalchemy import make_url

        assert isinstance(location, SqlLocation)
        url = make_url(location.url)
        given = {"host": url.host, "port": url.port, **url.query, **location.connect_args}
        host, port = (
            given["host"],
            given["port"] or (5432 if "postgresql" in url.drivername else 3306),
        )
    return "localhost" if host in (None, "", "127.0.0.1", "::1") else str(host).lower(), str(port)


def redis_location(url: str) -> Location:
    from redis.connection import parse_url

    params = parse_url(url)  # type: ignore[no-untyped-call]
    location = RedisLocation(with_tls_names(params))
    parts = urlsplit(url)
    # redis-py would fall back on localhost and database 0 without a word.
    if parts.scheme != "unix" and not (parts.hostname and re.fullmatch(r"/?\d*/?", parts.path)):
        raise ValueError
    if "@" in parts.fragment:
        raise ValueError
    location.pool(1).make_connection()  # Does not connect, but refuses unknown options.
    return location


def with_tls_names(params: dict[str, Any]) -> dict[str, Any]:
    """Celery's URLs say ``CERT_REQUIRED`` where redis-py's say ``required``."""
    if isinstance(name := params.get("ssl_cert_reqs"), str):
        params["ssl_cert_reqs"] = getattr(ssl, "CERT_" + name.upper().removeprefix("CERT_"), name)
    return params


def sql_lacks() -> str:
    """What a journal in a database needs and this installation does not have, if anything."""
    try:
        from sqlalchemy import __version__ as version
    except ImportError:
        version = ""
    if version and not version.startswith(("0.", "1.")):
        return ""
    found = f", not {version}" if version else ""
    return f"needs SQLAlchemy 2{found}. Install it with: pip install 'failwell[sql]'"


def require_sql() -> None:
    """Moving on to the next place would part this process's journal from the others'."""
    if lack := sql_lacks():
        raise ImproperlyConfigured(
            f"failwell's journal is in a database, so it {lack}. Or set failwell_backend to a "
            "redis:// URL in every process."
        )


def sql_location(url: str, connect_args: Mapping[str, object]) -> SqlLocation | None:
    dialect = url.partition("://")[0].partition("+")[0]
    if dialect not in (*_DRIVERS, "sqlite"):
        return None
    require_sql()
    from sqlalchemy.exc import ArgumentError

    try:
        return _sql_location(url, dialect, connect_args)
    except ArgumentError as error:
        raise ValueError("The database's URL is not valid.") from error


def driver_named(dialect: str, module: str) -> str:
    """SQLAlchemy's name for a driver's module; empty if the journal cannot use it."""
    return next((name for name, one in _DRIVERS[dialect].items() if one == module), "")


def _driver(dialect: str, wanted: str) -> str:
    """The one that a URL names, if the journal can use it, or else any that is installed."""
    drivers = _DRIVERS[dialect]
    for name in [wanted] if wanted in drivers else drivers:
        with suppress(ImportError):
            # PyMySQL can pose as MySQLdb, but would not in the heartbeat's own process.
            return driver_named(dialect, import_module(drivers[name]).__name__) or name
    return wanted if wanted in drivers else next(iter(drivers))


def _sql_location(url: str, dialect: str, connect_args: Mapping[str, object]) -> SqlLocation | None:
    from sqlalchemy import make_url

    parsed = make_url(url)
    if dialect == "sqlite":
        path = parsed.database or ":memory:"
        in_memory = ":memory:" in path or parsed.query.get("mode") == "memory"
        if in_memory or parsed.get_driver_name() != "pysqlite":
            return None
        if "uri" not in parsed.query:
            # A task may change the working directory.
            parsed = parsed.set(database=str(Path(path).absolute()))
    elif "@" in f"{parsed.host}{parsed.database}":
        raise ValueError("The database URL's password must be %-escaped.")
    elif dialect != "postgresql" and not parsed.database:
        raise ValueError("The MySQL URL must name a database.")
    else:
        driver = _driver(dialect, parsed.drivername.partition("+")[2])
        parsed = parsed.set(drivername=f"{dialect}+{driver}")
    kind = parsed.get_dialect()
    kind(dbapi=kind.import_dbapi()).create_connect_args(parsed)  # type: ignore[call-arg]
    return SqlLocation(parsed.render_as_string(hide_password=False), connect_args)
