"""Tells a server that is away from a call that can never work, by its driver's own classes."""

import errno
import socket
import sys
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

#: SQLSTATE prefixes: connection, standby, login, deadlock, resources, lock, shutdown, I/O.
_POSTGRES_STATES = ("08", "25006", "28", "40", "53", "55P03", "57", "58")
_MYSQL_CODES = {1040, 1045, 1053, 1205, 1213, 1290, 1927, 2002, 2003, 2005, 2006, 2013, 2055, 4031}
_SQLITE_TEXTS = ("is locked", "unable to open", "disk I/O error", "disk is full")
_REDIS_TEXTS = ("read only replica", "maxmemory", "MISCONF", "BUSY", "CLUSTERDOWN", "MASTERDOWN")
_AWS_TEXTS = ("Throttl", "ThroughputExceeded", "RequestLimitExceeded")
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


def _postgres(error: Any) -> bool:
    if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return bool(state.startswith(_POSTGRES_STATES))
    return _is_any(error, ("psycopg", "psycopg2"), ("OperationalError", "InterfaceError"))


def _mysql(error: Any) -> bool:
    # MySQL's own driver gives a lost connection no number.
    return bool(error.args and error.args[0] in (*_MYSQL_CODES, -1))


def _aws(error: Any) -> bool:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status >= 500 or status == 429 or _says(_AWS_TEXTS)(error.response.get("Error"))


def _says(texts: tuple[str, ...]) -> Callable[[Any], bool]:
    return lambda error: any(text in str(error) for text in texts)


#: The drivers that have one class for both kinds of error, each with its way to tell them apart.
_MIXED: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("psycopg", "Error"): _postgres,
    ("psycopg2", "Error"): _postgres,
    ("MySQLdb", "OperationalError"): _mysql,
    ("pymysql", "OperationalError"): _mysql,
    ("mysql.connector", "DatabaseError"): _mysql,
    ("sqlite3", "Error"): _says(_SQLITE_TEXTS),
    ("botocore.exceptions", "ClientError"): _aws,
    ("botocore.exceptions", "ParamValidationError"): lambda error: False,
    ("redis.exceptions", "ClusterDownError"): lambda error: True,
    ("redis.exceptions", "ResponseError"): _says(_REDIS_TEXTS),
    ("redis.exceptions", "DataError"): lambda error: False,
    # Whatever caused it, it was a value that was being encoded, and no server that was called.
    ("kombu.exceptions", "SerializationError"): lambda error: False,
}

#: These mean an outage, unless they wrap an error of a driver above.
_AWAY = {
    "amqp.exceptions": ("ConnectionError",),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError"),
    "cassandra.cluster": ("NoHostAvailable",),
    "django.db.utils": ("OperationalError", "InterfaceError"),
    "elastic_transport": ("ConnectionError", "ConnectionTimeout"),
    "kombu.exceptions": ("OperationalError",),
    "pylibmc": ("ConnectionError", "ServerDown"),
    "pymongo.errors": ("ConnectionFailure",),
    "redis.exceptions": ("ConnectionError", "TimeoutError"),
    "requests.exceptions": ("ConnectionError", "Timeout"),
    "sqlalchemy.exc": ("OperationalError", "InterfaceError", "TimeoutError", "DisconnectionError"),
}


def is_outage(error: BaseException) -> bool:
    """Whether a call to the broker or the result backend may work if it is made again later."""
    away = False
    seen: BaseException | None = error
    for _ in range(5):
        if seen is None:
            break
        if seen.__context__ and _is_aftermath(seen):
            return is_outage(seen.__context__)
        for (module, name), passes in _MIXED.items():
            if _is_any(seen, (module,), (name,)):
                return passes(seen)
        if isinstance(seen, KeyError):
            return away and _is_from_transport(seen)
        away = away or _is_network(seen) or _is_on_closed_channel(seen)
        away = away or any(_is_any(seen, (module,), names) for module, names in _AWAY.items())
        seen = seen.__cause__
    return away


def _is_aftermath(error: BaseException) -> bool:
    """Celery asks again in a transaction that has just failed, which hides why it failed."""
    aborted = "25P02" in (getattr(error, "sqlstate", None), getattr(error, "pgcode", None))
    return aborted or _is_any(error, ("sqlalchemy.exc",), ("PendingRollbackError",))


def _is_from_transport(error: BaseException) -> bool:
    """kombu takes any ``KeyError`` for a lost connection, even one from building the message."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return any(name.startswith("kombu.transport") for name in modules)


def _is_on_closed_channel(error: BaseException) -> bool:
    """If kombu reconnects to declare a queue, it may publish on the channel that it closed."""
    return isinstance(error, AttributeError) and any(
        getattr(frame.f_locals.get("channel"), "connection", True) is None
        for frame, _ in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "kombu.messaging"
    )


def _is_network(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError | socket.gaierror) or (
        isinstance(error, OSError) and error.errno in _NO_ROUTE
    )


def _is_any(error: BaseException, modules: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """A driver that is not imported has raised nothing."""
    kinds = (getattr(sys.modules.get(module), name, ()) for module in modules for name in names)
    return isinstance(error, tuple(kinds))
