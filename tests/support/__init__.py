"""Throwaway servers, real workers and a faulty network, for tests, benchmarks and chaos runs.

Only ``warning_guard``, which is a plugin, imports pytest.
"""

from support.browser import Chromium, find_chromium
from support.clusters import RedisCluster
from support.databases import MariaDB, PgBouncer
from support.processes import forget_celery_environment
from support.programs import MissingServer
from support.proxy import Proxy
from support.servers import Postgres, RabbitMQ, Redis
from support.waiting import wait_for
from support.workers import Worker

__all__ = [
    "Chromium",
    "MariaDB",
    "MissingServer",
    "PgBouncer",
    "Postgres",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "RedisCluster",
    "Worker",
    "find_chromium",
    "forget_celery_environment",
    "wait_for",
]
