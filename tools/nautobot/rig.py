"""Nautobot on throwaway servers."""

import os
import subprocess
import sys
import uuid
from importlib.metadata import version
from pathlib import Path

from cryptography.fernet import Fernet

from support import Postgres, Redis
from support.ports import HOST
from support.processes import Process, clean_environment

HERE = Path(__file__).parent
SERVER = Path(sys.executable).with_name("nautobot-server")
#: Migrating takes minutes, so the database that it gives stays with the environment.
MIGRATED = Path(sys.prefix) / f"nautobot-{version('nautobot')}.sql"


def point_at(postgres: Postgres, redis: Redis, folder: Path) -> None:
    """For this process and those that it starts."""
    kept = clean_environment("NAUTOBOT_", "CELERY_", "OTEL_", "PG")
    os.environ.clear()
    os.environ.update(
        kept,
        NAUTOBOT_CONFIG=str(HERE / "config.py"),
        NAUTOBOT_ROOT=str(folder),
        NAUTOBOT_JOBS_ROOT=str(HERE / "jobs"),
        NAUTOBOT_SECRET_KEY=uuid.uuid4().hex * 2,
        NAUTOBOT_DB_HOST=HOST,
        NAUTOBOT_DB_PORT=str(postgres.port),
        NAUTOBOT_DB_NAME="postgres",
        NAUTOBOT_DB_USER="postgres",
        NAUTOBOT_REDIS_HOST=HOST,
        NAUTOBOT_REDIS_PORT=str(redis.port),
        NAUTOBOT_CELERY_BROKER_URL=redis.url,
        JOURNAL_KEY=Fernet.generate_key().decode(),
        TMPDIR=str(folder),
        C_FORCE_ROOT="1",
        PYTHONUNBUFFERED="1",
    )


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dump(postgres: Postgres, *options: str) -> str:
    return run("pg_dump", *_address(postgres), *options)


def migrate(postgres: Postgres) -> None:
    if MIGRATED.exists():
        run("psql", *_address(postgres), "--no-psqlrc", "--set=ON_ERROR_STOP=1", "-f", MIGRATED)
        return
    run(SERVER, "migrate", "--no-input")
    partial = MIGRATED.with_suffix(".partial")
    partial.write_text(dump(postgres))
    partial.rename(MIGRATED)


def _address(postgres: Postgres) -> list[str]:
    return [f"--host={HOST}", f"--port={postgres.port}", "--username=postgres", "--dbname=postgres"]


def start_worker(queue: str, **env: str) -> Process:
    name = f"{queue}@test"
    options = [f"--hostname={name}", f"--queues={queue}", "--concurrency=1", "--loglevel=INFO"]
    worker = Process(name, [SERVER, "celery", "worker", *options], env=os.environ | env)
    worker.wait_until_ready(f"{name} ready.", timeout=300)
    return worker
