"""Where an app's journal lives. Finding out opens no connection of its own."""

import ssl
import sys
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

from celery.exceptions import ImproperlyConfigured
from kombu.utils.url import maybe_sanitize_url

from failwell import compat
from failwell.journal.store import Store
from failwell.settings import Settings

HOW_TO_TURN_ON = "Set failwell_backend to a redis:// or postgresql:// URL that all workers share."

_OFF = ("none", "off", "disabled", "false", "0")


class Location(Protocol):
    """Picklable, so that a helper process can reach the same journal."""

    @property
    def label(self) -> str:
        """For people: it has no password."""

    def open(self, namespace: str, timeout: float) -> Store: ...


@dataclass
class RedisLocation:
    params: dict[str, Any]
    #: The transport options, for the key prefix and for Sentinel.
    options: dict[str, Any] = field(default_factory=dict)
    sentinels: list[tuple[str, int]] = field(default_factory=list)

    @property
    def label(self) -> str:
        params, db = self.params, self.params.get("db", 0)
        if self.sentinels:
            return f"sentinel://{self.options.get('master_name')}/{db}"
        where = (
            params.get("path") or f"{params.get('host', 'localhost')}:{params.get('port', 6379)}"
        )
        return f"redis://{where}/{db}"

    def open(self, namespace: str, timeout: float) -> Store:
        from redis import ConnectionPool, Sentinel
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        from failwell.journal.redis import RedisStore

        patience = {"socket_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
        if "path" not in self.params:
            patience["socket_connect_timeout"] = min(timeout, 3)
        ignored = ("max_connections", "retry_on_timeout", "decode_responses", "hosts")
        params = {k: v for k, v in self.params.items() if k not in ignored} | patience
        if self.sentinels:
            sentinel = Sentinel(  # type: ignore[no-untyped-call]
                self.sentinels,
                min_other_sentinels=self.options.get("min_other_sentinels", 0),
                sentinel_kwargs=(self.options.get("sentinel_kwargs") or {}) | patience,
                **params,
            )
            pool = sentinel.master_for(self.options.get("master_name")).connection_pool  # type: ignore[no-untyped-call]
        else:
            pool = ConnectionPool(**params)
        # A colon in the namespace must not reach into another namespace's keys.
        space = namespace.replace("%", "%25").replace(":", "%3A")
        return RedisStore(pool, f"{self.options.get('global_keyprefix') or ''}failwell:{space}:")


@dataclass
class SqlLocation:
    url: str = field(repr=False)
    connect_args: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def label(self) -> str:
        from sqlalchemy import make_url

        return make_url(self.url).set(query={}).render_as_string(hide_password=True)

    def open(self, namespace: str, timeout: float) -> Store:
        from failwell.journal.sql import SqlStore
        from failwell.journal.sql_link import Link

        return SqlStore(Link(self.url, self.connect_args, timeout), namespace)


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


def _from_url(app: Any, text: str) -> Location:
    scheme, separator, rest = text.partition("://")
    scheme = scheme.lower().removeprefix("db+")
    url = ("postgresql" if scheme == "postgres" else scheme) + separator + rest
    try:
        if scheme == "sentinel":
            from celery.backends.redis import SentinelBackend

            return _from_redis_backend(SentinelBackend(app=app, url=url))
        if scheme in ("redis", "rediss", "unix"):
            from redis.connection import parse_url

            return RedisLocation(_with_tls_names(dict(parse_url(url))))  # type: ignore[no-untyped-call]
        if location := _from_sql(url, {}):
            return location
        problem = "is not a Redis, PostgreSQL or SQLite file URL"
    except ImportError as error:
        problem = f"needs a driver ({error}): install failwell[redis] or failwell[postgres]"
    except ValueError:
        problem = "is not a valid URL"
    shown = maybe_sanitize_url(url) if "@" not in url else f"{scheme}://..."
    raise ImproperlyConfigured(f"failwell_backend {shown!r} {problem}. {HOW_TO_TURN_ON}")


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
    if dialect == "sqlite" and ":memory:" in (parsed.database or ":memory:"):
        return None
    if parsed.drivername == "postgresql" and compat.importable("psycopg"):
        parsed = parsed.set(drivername="postgresql+psycopg")
    parsed.get_dialect().import_dbapi()
    return SqlLocation(parsed.render_as_string(hide_password=False), connect_args)


def _from_redis_backend(backend: Any) -> Location:
    params = dict(backend.connparams)
    options = dict(backend.app.conf.get("result_backend_transport_options") or {})
    return RedisLocation(params, options, [(h["host"], h["port"]) for h in params.get("hosts", ())])


def _from_results(app: Any) -> Location | None:
    backend = app.backend
    if compat.is_redis(backend):
        return _from_redis_backend(backend)
    if compat.is_sqlalchemy(backend):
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
        return SqlLocation(f"sqlite:///{params['database']}", timeout)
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
