"""The servers and the three workers of a run."""

import itertools
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from chaos.clients import as_client
from chaos.diary import Diary
from chaos.tasks import build
from support import Postgres, Proxy, RabbitMQ, Redis, Worker

ROOT = Path(__file__).resolve().parents[1]
WORKERS, PROCESSES = 3, 3


@dataclass(frozen=True)
class Options:
    setup: str = "redis"
    workflows: int = 10_000
    seed: int = 1
    plain: bool = False
    without: str | None = None
    #: The results go through the journal's proxy too, and the journal is found without a setting.
    shared: bool = False
    smoke: bool = False

    @property
    def lease(self):
        return 2 if self.smoke else 6

    @property
    def visibility_timeout(self):
        # The smoke run needs no redelivery, and a busy machine must not cause one.
        return 3600 if self.smoke else 10


class Cluster(ExitStack):
    """``store`` is the server that keeps the results and the journal."""

    def __init__(self, options, folder):
        super().__init__()
        self.options, self.folder, self.diary = options, folder, Diary(folder)
        self.workers = [None] * WORKERS
        self._boots = itertools.count(1)
        self._slots = [threading.Lock() for _ in range(WORKERS)]

    def start(self):
        kinds = (Redis, Redis) if self.options.setup == "redis" else (RabbitMQ, Postgres)
        self.broker, self.store = (self.enter_context(kind(persistent=True)) for kind in kinds)
        self.proxy = self.enter_context(Proxy(self.store))
        self.settings = self._settings()
        # This process is a host of its own too, for the writes that it puts by during an outage.
        self.callback(setattr, tempfile, "tempdir", tempfile.gettempdir())
        tempfile.tempdir = tempfile.mkdtemp(prefix="publisher-", dir=self.folder)
        # Makes Celery's tables, which its pool processes would race each other for.
        self.client().backend.get_state("none")
        self.callback(self._retire_all)
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self.replace_worker, range(WORKERS)))

    def _settings(self):
        options, on_redis = self.options, self.options.setup == "redis"
        results = self.proxy.url if options.shared else self.store.url
        redelivery = {
            "visibility_timeout": options.visibility_timeout,
            "unacked_restore_interval": 1,
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 3,
        }
        settings = {
            "broker_url": self.broker.url,
            "broker_transport_options": redelivery if on_redis else {"confirm_publish": True},
            "broker_connection_retry_on_startup": True,
            "result_backend": results if on_redis else f"db+{results}",
            "worker_lost_wait": 1,
        }
        ours = {
            "failwell_backend": None if options.shared else self.proxy.url,
            "failwell_lease": options.lease,
            # Each handler is a run too, and no run may be pruned before it has been looked at.
            "failwell_keep_succeeded": 4 * options.workflows,
        }
        return settings if options.plain else settings | ours

    def client(self):
        """A new app for the calling thread."""
        app = as_client(build(self.diary, self.settings, self.options.plain))
        self.callback(app.close)
        return app

    def hold(self, slot):
        """A lock for whoever is doing something to a worker."""
        return self._slots[slot]

    def replace_worker(self, slot):
        self._retire(slot)
        name = f"worker{slot}.{next(self._boots)}@chaos"
        # As on a host of its own, a worker's temporary files outlive it but are not shared.
        temporary = self.folder / f"host{slot}"
        temporary.mkdir(exist_ok=True)
        about = {"folder": str(self.folder), "worker": name, "settings": self.settings}
        about |= {"plain": self.options.plain, "without": self.options.without}
        env = {"CHAOS": json.dumps(about), "TMPDIR": str(temporary)}
        args = ["--loglevel=WARNING"]
        self.workers[slot] = Worker("chaos.app", env, "prefork", PROCESSES, args, ROOT, name=name)

    def revive_workers(self):
        """What a supervisor would do about a worker that ended by itself."""
        for slot, lock in enumerate(self._slots):
            if lock.acquire(blocking=False):
                try:
                    if not (worker := self.workers[slot]).alive():
                        now = time.time()
                        about = {"worker": worker.name, "since": now - 1, "until": now}
                        self.diary.write("fault", kind="own-exit", **about)
                        self.replace_worker(slot)
                finally:
                    lock.release()

    def _retire(self, slot):
        if worker := self.workers[slot]:
            worker.kill()
            (self.folder / f"{worker.name}.log").write_text(worker.log())

    def _retire_all(self):
        for slot in range(WORKERS):
            self._retire(slot)
