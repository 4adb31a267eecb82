"""Where an app's journal lives. Finding out opens no connection of its own."""

import re
import ssl
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from celery.exceptions import ImproperlyConfigured

from failwell.adapters import compat
from failwell.settings import Settings
from failwell.store.interface import Store
from failwell.store.presence import Presence

HOW_TO_TURN_ON = "Set failwell_backend to a redis:// or postgresql:// URL that all workers share."

_OFF = ("none", "off", "disabled", "false", "0")
_CLIENT_OPTIONS = ("max_connections", "retry_on_timeout", "decode_responses", "hosts")
#: In seconds. Long, since giving up on a slow server would close the connection.
_PRESENCE_TIMEOUT = 30
_POSTGRES_DRIVERS = ("psycopg", "psycopg2")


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
        from failwell.store.redis.store import RedisStore

        return RedisStore(self.pool(timeout), self.prefix(namespace))

    def prefix(self, namespace: str) -> str:
        # A colon in the namespace must not reach into another namespace's keys.
        space = namespace.replace("%", "%25").replace(":", "%3A")
        return f"{self.options.get('global_keyprefix') or ''}failwell:{space}:"


@dataclass
class SqlLocation:
    url: str = field(repr=False)
    connect_args: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def label(self) -> str:
        from sqlalchemy import make_url

        return make_url(self.url).set(query={}).render_as_string(hide_password=True)

    def open(self, namespace: str, timeout: float) -> Store:
        from failwell.store.sql.link import Link
        from failwell.store.sql.store import SqlStore

        return SqlStore(Link(self.url, self.connect_args, timeout), namespace)


@dataclass
class DjangoSqliteLocation(SqlLocation):
    alias: str = "default"

    def locked_by_caller(self) -> bool:
        """SQLite has one writer, so the journal would wait for this thread's own transaction."""
        return bool(sys.modules["django.db"].connections[self.alias].in_atomic_block)


def presence(location: Location, store: Store, namespace: str, worker_id: str) -> Presence:
    """``store`` is the one that the location has opened."""
    if isinstance(location, RedisLocation):
        from failwell.store.redis.presence import RedisPresence

        return RedisPresence(
            worker_id, location.pool(_PRESENCE_TIMEOUT), location.prefix(namespace)
        )
    from sqlalchemy import make_url

    from failwell.store.sql.presence import PostgresPresence, SqlitePresence
    from failwell.store.sql.store import SqlStore

    assert isinstance(location, SqlLocation)
    assert isinstance(store, SqlStore)
    if store.postgres:
        return PostgresPresence(worker_id, store)
    return SqlitePresence(
        worker_id, store, str(make_url(location.url).database).removeprefix("file:")
    )


def identity(location: Location) -> str:
    """Differs between journals, even where their labels are alike. Not for showing."""
    more: list[object] = []
    if isinstance(location, RedisLocation):
        more = [sorted(location.sentinels), location.options.get("global_keyprefix")]
    elif isinstance(location, SqlLocation):
        more = [location.url, *map(location.connect_args.get, ("host", "port", "options"))]
    return f"{location.label} {more}"


def namespace(app: Any, settings: Settings) -> str:
    """Apps that share a broker differ in name or in default queue."""
    if settings.namespace:
        return settings.namespace
    queue = app.conf.task_default_queue
    return (app.main or "__main__") + ("" if queue == "celery" else f"/{queue}")


def locate(app: Any, settings: Settings) -> Location | None:
    if settings.backend:
        return None if settings.backend.lower() in _OFF else _from_url(app, settings.backend)
    return _from_results(app) or _from_broker(app) or _from_django(app)


def shares_server(app: Any, settings: Settings, location: Location) -> bool:
    """Whether the broker or the result backend is on the journal's server."""
    if not settings.backend:
        return True
    with suppress(Exception):  # A backend that cannot be made is for Celery to report.
        others = (_from_results(app), _from_broker(app), _from_django(app))
        return _server(location) in [_server(other) for other in others if other]
    return False


def _server(location: Location) -> tuple[str, str]:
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
        host, port = given["host"], given["port"] or 5432
    return "localhost" if host in (None, "", "127.0.0.1", "::1") else str(host).lower(), str(port)


def _from_url(app: Any, text: str) -> Location:
    from sqlalchemy.exc import ArgumentError

    scheme, separator, rest = text.partition("://")
    scheme = re.sub(r"^postgres\b", "postgresql", scheme.lower().removeprefix("db+"))
    url = scheme + separator + rest
    try:
        if scheme == "sentinel":
            return _from_sentinel_url(app, url)
        if scheme in ("redis", "rediss", "unix"):
            return _from_redis_url(url)
        if location := _from_sql(url, {}):
            return location
        problem = "is not a Redis, PostgreSQL or SQLite file URL"
    except ImportError as error:
        problem = f"needs a driver ({error}): install failwell[redis] or failwell[postgres]"
    except (ArgumentError, TypeError, ValueError):
        problem = (
            "is not a valid URL: check its port, database and options, and %-escape its password"
        )
    # In a URL that cannot be read, any part after the scheme may be the password.
    shown = f" '{scheme}://...'" if separator and re.fullmatch(r"[\w+]+", scheme) else ""
    raise ImproperlyConfigured(f"failwell_backend{shown} {problem}. {HOW_TO_TURN_ON}")


def _from_redis_url(url: str) -> Location:
    from redis.connection import parse_url

    params = parse_url(url)  # type: ignore[no-untyped-call]
    location = RedisLocation(_with_tls_names(params))
    parts = urlsplit(url)
    # redis-py would fall back on localhost and database 0 without a word.
    if parts.scheme != "unix" and not (parts.hostname and re.fullmatch(r"/?\d*/?", parts.path)):
        raise ValueError
    if "@" in parts.fragment:
        raise ValueError
    location.pool(1).make_connection()  # Does not connect, but refuses unknown options.
    return location


def _from_sentinel_url(app: Any, url: str) -> Location:
    from celery.backends.redis import SentinelBackend

    location = _from_redis_backend(SentinelBackend(app=app, url=url))
    if not location.options.get("master_name"):
        raise ImproperlyConfigured(
            "failwell_backend is a Sentinel URL, so result_backend_transport_options needs a "
            "master_name."
        )
    return location


def _with_tls_names(params: dict[str, Any]) -> dict[str, Any]:
    """Celery's URLs say ``CERT_REQUIRED`` where redis-py's say ``required``."""
    if isinstance(name := params.get("ssl_cert_reqs"), str):
        params["ssl_cert_reqs"] = getattr(ssl, "CERT_" + name.upper().removeprefix("CERT_"), name)
    return params


def _from_sql(url: str, connect_args: dict[str, Any]) -> Location | None:
    dialect = url.partition("://")[0].partition("+")[0]
    if dialect not in ("postgresql", "sqlite"):
        return None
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
        raise ValueError("The PostgreSQL URL's password must be %-escaped.")
    elif parsed.drivername.partition("+")[2] not in _POSTGRES_DRIVERS:
        driver = next(filter(compat.importable, _POSTGRES_DRIVERS), _POSTGRES_DRIVERS[0])
        parsed = parsed.set(drivername=f"postgresql+{driver}")
    kind = parsed.get_dialect()
    kind(dbapi=kind.import_dbapi()).create_connect_args(parsed)  # type: ignore[call-arg]
    return SqlLocation(parsed.render_as_string(hide_password=False), connect_args)


def _from_redis_backend(backend: Any) -> RedisLocation:
    params = dict(backend.connparams)
    options = dict(backend.app.conf.get("result_backend_transport_options") or {})
    return RedisLocation(params, options, [(h["host"], h["port"]) for h in params.get("hosts", ())])


def _from_results(app: Any) -> Location | None:
    backend = app.backend
    if compat.is_redis(backend):
        return _from_redis_backend(backend)
    if compat.is_sqlalchemy(backend):
        # Results may use a driver that the journal cannot.
        with suppress(ImportError):
            return _from_sql(str(backend.url), dict(backend.engine_options.get("connect_args", {})))
    return None


def _from_broker(app: Any) -> Location | None:
    with app.connection_for_write() as broker:
        if broker.transport.driver_type != "redis":
            return None
        import redis

        params = {
            "db": int(str(broker.virtual_host or "").strip("/") or 0),
            "username": broker.userid,
            "password": broker.password,
        }
        if provider := getattr(broker, "credential_provider", None):
            made = compat.symbol_by_name(provider)() if isinstance(provider, str) else provider
            params = {"db": params["db"], "credential_provider": made}
        options, host = dict(broker.transport_options), broker.hostname or "127.0.0.1"
        tls = _with_tls_names(dict(broker.ssl)) if isinstance(broker.ssl, dict) else {}
        if broker.transport_cls == "sentinel":
            urls = [urlsplit(url) for url in broker.alt]
            hosts = [(url.hostname or host, url.port or 26379) for url in urls]
            params |= tls | ({"ssl": True} if tls else {})
            return RedisLocation(params, options, hosts or [(host, broker.port or 26379)])
        if host.startswith("socket://"):
            unix = redis.UnixDomainSocketConnection
            params |= {"connection_class": unix, "path": urlsplit(host).path}
        else:
            params |= {"host": host, "port": broker.port or 6379}
            if tls or broker.transport_cls == "rediss":
                params |= tls | {"connection_class": redis.SSLConnection}
        return RedisLocation(params, options)


def _from_django(app: Any) -> Location | None:
    """django-celery-results' database, on connections of our own: never a task's transaction."""
    if not compat.is_django(app.backend):
        return None
    db = sys.modules["django.db"]
    connection = db.connections[db.router.db_for_write(app.backend.TaskModel)]
    params = connection.get_connection_params()
    if connection.vendor == "sqlite" and not connection.is_in_memory_db():
        timeout = {"timeout": params["timeout"]} if "timeout" in params else {}
        return DjangoSqliteLocation(f"sqlite:///{params['database']}", timeout, connection.alias)
    if connection.vendor != "postgresql":
        return None
    from sqlalchemy import URL

    url = URL.create(
        f"postgresql+{connection.Database.__name__}",
        username=params.pop("user", None),
        database=params.pop("dbname", None) or params.pop("database", None),
    )
    plain = {name: value for name, value in params.items() if isinstance(value, str | int)}
    return SqlLocation(url.render_as_string(), plain)
