"""Finds an app's journal. That opens no connection of its own."""

import re
from collections.abc import Iterator
from contextlib import suppress

from celery import Celery
from celery.exceptions import ImproperlyConfigured

from failwell.adapters.brokers import broker_on
from failwell.adapters.results import results_in
from failwell.settings import Settings
from failwell.store.locate import Location, redis_location, server_of, sql_location

HOW_TO_TURN_ON = "Set failwell_backend to a redis:// or postgresql:// URL that all workers share."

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
    return next(filter(None, _candidates(app)), None)


def shares_server(app: Celery, settings: Settings, location: Location) -> bool:
    """Whether the broker or the result backend is on the journal's server."""
    if not settings.backend:
        return True
    with suppress(Exception):  # A backend that cannot be made is for Celery to report.
        return server_of(location) in [server_of(other) for other in _candidates(app) if other]
    return False


def _candidates(app: Celery) -> Iterator[Location | None]:
    """The app's own servers, the best first."""
    results = results_in(app.backend)
    if not results.yields_journal:
        yield results.journal_location()
    with app.connection_for_write() as connection:
        on_broker = broker_on(connection).journal_location()
    yield on_broker
    if results.yields_journal:
        yield results.journal_location()


def _from_url(app: Celery, text: str) -> Location:
    from sqlalchemy.exc import ArgumentError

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
