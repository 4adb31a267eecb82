"""The demo's broker and result backend: in its folder, or on servers that others may be using."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from celery import Celery
from kombu.entity import Exchange, Queue

from failwell.adapters import compat
from failwell.adapters.brokers import broker_on
from failwell.adapters.results import results_in
from failwell.adapters.results.base import stand_in_id
from failwell.context import AppContext
from failwell.core.redaction.redact import Redactor, shorten
from failwell.core.report.assemble import assemble
from failwell.hooks.install import install
from failwell.store.interface import ALL
from failwell.store.locate import SqlLocation, sql_lacks

#: In seconds: how long a server has to answer.
TIMEOUT = 5


class CannotStart(Exception):
    """The demo lacks something that it needs. The message is one line."""


@dataclass(frozen=True)
class Setup:
    folder: str
    #: Names the queue, the journal's namespace and every Redis key.
    name: str
    broker: str
    backend: str

    @classmethod
    def of(cls, folder: str, broker: str | None, backend: str | None) -> "Setup":
        urls = {"broker": (broker or "").strip(), "backend": (backend or "").strip()}
        for option, url in urls.items():
            if re.search(r"^(\w+\+)?memory://|:memory:", url):
                raise CannotStart(f"--{option} is in memory, where the worker cannot reach it.")
            # Celery would fill in what is missing with a guess at a server.
            if url and not re.match(r"[\w+]+://.", url):
                raise CannotStart(
                    f"--{option} needs a whole URL, such as redis://localhost:6379/0."
                )
        if not urls["backend"].startswith(("redis", "sentinel")) and (lack := sql_lacks()):
            raise CannotStart(f"Without a Redis --backend, the demo {lack}")
        return cls(folder, f"failwell-demo-{uuid4().hex[:8]}", **urls)


def describe(setup: Setup) -> str:
    if not (setup.broker or setup.backend):
        return "its broker and results in a temporary folder"
    broker, backend = (_shown(url) or "a temporary folder" for url in (setup.broker, setup.backend))
    return f"its broker at {broker} and its results at {backend}"


def _shown(url: str) -> str:
    return re.sub(r"(?<=://).*@", "***@", url, flags=re.DOTALL).partition("?")[0]


def make_app(setup: Setup) -> Celery:
    name = setup.name
    app = Celery(name, fixups=[])
    app.conf.update(
        _real_broker(setup) if setup.broker else _embedded_broker(Path(setup.folder)),
        result_backend=setup.backend or f"db+sqlite:///{setup.folder}/results.db?timeout=30",
        result_backend_transport_options={"global_keyprefix": f"{name}:"},
        result_chord_retry_interval=0.1,
        redis_socket_timeout=TIMEOUT,
        redis_socket_connect_timeout=TIMEOUT,
        task_queues=[Queue(name, Exchange(name, auto_delete=True), name)],
        task_default_queue=name,
        control_exchange=name,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=0,
        failwell_namespace=name,
    )
    if setup.backend.startswith("db+postgresql"):
        app.conf.database_engine_options = {"connect_args": {"connect_timeout": TIMEOUT}}
    if not re.match(r"redis|sentinel|db\+(postgresql|sqlite)|$", setup.backend):
        app.conf.failwell_backend = f"sqlite:///{setup.folder}/journal.db?timeout=30"
    install(app)
    return app


def _real_broker(setup: Setup) -> dict[str, object]:
    # Workers on one Redis share a list of unacknowledged messages, and redeliver each other's.
    redis = {"global_keyprefix": f"{setup.name}:"}
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), TIMEOUT)
    is_redis = setup.broker.lower().startswith(("redis", "sentinel"))
    return {
        "broker_url": setup.broker,
        "broker_transport_options": redis | timeouts if is_redis else {},
    }


def _embedded_broker(folder: Path) -> dict[str, object]:
    queue, taken, control = (folder / name for name in ("queue", "taken", "control"))
    for path in (queue, taken, control):
        path.mkdir(exist_ok=True)
    return {
        "broker_url": "filesystem://",
        "broker_transport": "failwell.demo.transport:Transport",
        "broker_transport_options": {
            "data_folder_in": str(queue),
            "data_folder_out": str(queue),
            "control_folder": str(control),
            # Or else kombu moves each message through the system's temporary folder.
            "store_processed": True,
            "processed_folder": str(taken),
            "polling_interval": 0.02,
        },
    }


def check(app: Celery, setup: Setup) -> None:
    """Asks each server once. Left to itself, Celery would keep trying."""
    with _explained("broker", setup.broker), app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
    with _explained("result backend", setup.backend):
        app.backend.ensure_chords_allowed()
        results_in(app.backend).ping()
        AppContext.of(app).store.now()


@contextmanager
def _explained(what: str, url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        redactor = Redactor()
        redactor.learn(url)
        text = redactor.scrub(str(error).strip().partition("\n")[0])
        why = shorten(text or type(error).__name__, 200).rstrip(". ")
        fix = "Start the server or correct the URL; without one, the demo needs no server."
        if url.startswith(("redis", "sentinel")) and not compat.importable("redis"):
            why, fix = "no Redis client", "Install it with: pip install 'failwell[redis]'"
        elif "postgresql" in url and isinstance(error, ImportError):
            fix = "Install 'failwell[postgres]', and begin the URL with db+postgresql+psycopg://"
        where = _shown(url) or "the temporary folder"
        raise CannotStart(f"Cannot use the {what} at {where} ({why}). {fix}") from None


def clear(app: Celery, setup: Setup) -> None:
    """Takes the demo's queue, results and runs off real servers, and nothing else."""
    for url, remove in ((setup.broker, _clear_broker), (setup.backend, _clear_backend)):
        try:
            if url:
                remove(app, setup.name)
        except Exception as error:
            problem = f"Could not remove {setup.name} from {_shown(url)} ({type(error).__name__})."
            print(problem, file=sys.stderr)


def _clear_broker(app: Celery, name: str) -> None:
    with app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        broker_on(connection).remove_queue(name)


def _clear_backend(app: Celery, name: str) -> None:
    context, backend = AppContext.of(app), app.backend
    if results_in(backend).clear_prefix(f"{name}:"):
        return
    for head in context.store.tagged([ALL], limit=10_000):
        if record := context.store.load(head.id):
            ids = {attempt.id for attempt in record.attempts.values() if attempt.id}
            for step_id in ids | {step.id for step in assemble(record).run.steps}:
                backend.forget(step_id)
                backend.forget(stand_in_id(step_id))
    if context.journal and isinstance(location := context.journal.location, SqlLocation):
        _clear_journal_tables(location, name)


def _clear_journal_tables(location: SqlLocation, name: str) -> None:
    from sqlalchemy import create_engine

    from failwell.store.sql import schema

    engine = create_engine(location.url, connect_args=location.connect_args)
    with engine.begin() as connection:
        for table in schema.metadata.tables.values():
            connection.execute(table.delete().where(table.c.space == name))
    engine.dispose()
