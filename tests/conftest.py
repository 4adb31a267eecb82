"""Shared servers, and what happens to a test whose server is not installed."""

import os
from collections import Counter

import pytest

pytest.register_assert_rewrite("lab")

from apps.front_ends import Desk
from support import (
    MariaDB,
    MissingServer,
    Postgres,
    RabbitMQ,
    Redis,
    RedisCluster,
    find_chromium,
    forget_celery_environment,
)
from support.sessions import make_tables_in_every_database

pytest_plugins = ["support.warning_guard"]

_MISSING = "Missing server: "
#: These go first, so that no process is left to finish one alone.
_SLOW_FILES = (
    "engine/test_matrix.py",
    "test_dialogs.py",
    "test_django_results.py",
    "test_looking.py",
    "test_lost_workers.py",
    "test_pipelines.py",
    "test_side_by_side.py",
    "test_smoke_runs.py",
    "test_stored.py",
)


@pytest.fixture(scope="session")
def redis_server():
    """Shared by many tests: take a `fresh()` database, and start your own server to break it."""
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def cluster_server():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mysql_server():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server():
    with RabbitMQ() as server:
        yield server


@pytest.fixture(scope="session")
def chromium():
    return find_chromium()


def pytest_configure():
    forget_celery_environment()
    make_tables_in_every_database()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.partition("::")[0].endswith(_SLOW_FILES))


def _skip_for_missing_server():
    try:
        return (yield)
    except MissingServer as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{_MISSING}{missing}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skip_for_missing_server())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skip_for_missing_server())


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    result = yield
    # Read from the reports, which are all that xdist brings back from its processes.
    reasons = (report.longrepr[-1] for report in terminalreporter.stats.get("skipped", ()))
    missing = Counter(reason.partition(_MISSING)[2] for reason in reasons if _MISSING in reason)
    if missing:
        terminalreporter.section("skipped for a missing server", yellow=True)
        for reason, count in sorted(missing.items()):
            terminalreporter.line(f"{count} skipped because {reason}")
    return result


@pytest.fixture(scope="session")
def servers(request):
    """Gives the broker and result backend for a name such as ``redis`` or ``rabbitmq+postgres``."""

    def fresh(server):
        if server in ("sqlite", "none"):
            return {"sqlite": "sqlite", "none": None}[server]
        url = request.getfixturevalue(f"{server}_server").fresh()
        return f"db+{url}" if server in ("postgres", "mysql") else url

    def urls(name):
        broker, _, backend = name.rpartition("+")
        return fresh(broker or "redis"), fresh(backend)

    return urls


@pytest.fixture(scope="module")
def desk(servers):
    """An app on Redis with one worker, for the command line and the dashboard."""
    with Desk(*servers("redis")) as desk:
        desk.worker()
        yield desk
