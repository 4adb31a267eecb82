"""Finds an app's journal. That opens no connection of its own."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress

from celery import Celery
from celery.exceptions import ImproperlyConfigured

from failwell.adapters.brokers import broker_on
from failwell.adapters.results import results_in
from failwell.settings import Settings
from failwell.store.locate import Location, RedisLocation, redis_location, server_of, sql_location

logger = logging.getLogger("failwell")

HOW_TO_TURN_ON = (
    "Set failwell_backend to a redis://, postgresql:// or mysql:// URL that all workers share."
)

_OFF = ("none", "off", "disabled", "false", "0")


def namespace(app: Celery, settings: Settings) -> str:
    """Apps that share a broker differ in name or in default queue."""
    if settings.namespace:
        return settings.namespace
    queue = app.conf.task_default_queue
    return (app.main or "__main__") + ("" if queue == "celery" else f"/{queue}")


def locate(app: Celery, settings: Settings) -> Location | None:
    if settings.backend:
        return None if settings.backend.lower() in _OFF else _from_url(app, settings.backend)
    location = next(filter(None, _candidates(app)), None)
    if location is None and (lack := results_in(app.backend).journal_lacks):
        logger.warning("The result backend could hold failwell's journal, which %s", lack)
    return location


def shares_server(app: Celery, settings: Settings, location: Location) -> bool:
    """Whether the broker or the result backend is on the journal's server."""
    if not settings.backend:
        return True
    with suppress(Exception):  # A backend that cannot be made is for Celery to report.
        others = _candidates(app, sql=not isinstance(location, RedisLocation))
        return server_of(location) in [server_of(other) for other in others if other]
    return False


def _candidates(app: Celery, sql: bool = True) -> Iterator[Location | None]:
    """The app's own servers, the best first. Even naming a database takes SQLAlchemy."""
    results = results_in(app.backend)
    wanted = sql or not results.on_sql
    if wanted and not results.yields_journal:
        yield results.journal_location()
    with app.connection_for_write() as connection:
        on_broker = broker_on(connection).journal_location()
    yield on_broker
    if wanted and results.yields_journal:
        yield results.journal_location()


def _from_url(app: Celery, text: str) -> Location:
    scheme, separator, rest = text.partition("://")
    scheme = re.sub(r"^postgres\b", "postgresql", scheme.lower().removeprefix("db+"))
    url = scheme + separator + rest
    try:
        if scheme == "sentinel":
            return _from_sentinel_url(app, url)
        if scheme in ("redis", "rediss", "unix"):
            return redis_location(url)
        if location := sql_location(url, {}):
            return location
        problem = "is not a Redis, PostgreSQL, MySQL or SQLite file URL"
    except ImportError as error:
        problem = f"needs a driver ({error}): install failwell[redis], [postgres] or [mysql]"
    except (TypeError, ValueError):
        problem = (
            "is not a valid URL: check its port, database and options, and %-escape its password"
        )
    # In a URL that cannot be read, any part after the scheme may be the password.
    shown = f" '{scheme}://...'" if separator and re.fullmatch(r"[\w+]+", scheme) else ""
    raise ImproperlyConfigured(f"failwell_backend{shown} {problem}. {HOW_TO_TURN_ON}")


def _from_sentinel_url(app: Celery, url: str) -> Location:
    from celery.backends.redis import SentinelBackend

    from failwell.adapters.results.redis import RedisResults

    location = RedisResults(SentinelBackend(app=app, url=url)).journal_location()
    if not location.options.get("master_name"):
        raise ImproperlyConfigured(
            "failwell_backend is a Sentinel URL, so result_backend_transport_options needs a "
            "master_name."
        )
    return location
