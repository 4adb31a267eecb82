"""The servers and the workers of a run."""

import itertools
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from chaos.clients import as_client
from chaos.diary import Diary
from chaos.options import SETUPS
from chaos.tasks import build
from support import Postgres, RabbitMQ, Redis, Worker

ROOT = Path(__file__).resolve().parents[1]
PROCESSES = 3
#: How often a worker is started in a row, at most.
BOOTS = 6

#: Only the servers' processes crash, so what they have written need not be synced to the disk.
_SERVERS = {
    "Redis": lambda: Redis(["--appendfsync", "no", "--databases", 1], persistent=True),
    "RabbitMQ": RabbitMQ,
    "Postgres": Postgres,
}


class Cluster(ExitStack):
    """``store`` is the server that keeps the results and the journal."""

    def __init__(self, options, folder):
        super().__init__()
        self.options, self.folder, self.diary = options, folder, Diary(folder)
        # Two can be paused, and a third be starting.
        self.workers = [None] * (3 if options.smoke else 4)
        #: The faults are to end, even a pause that has begun.
        self.calm = threading.Event()
        self._boots = itertools.count(1)
        self._slots = [threading.Lock() for _ in self.workers]

    def start(self):
        kinds = SETUPS[self.options.setup]
        self.broker, self.store = (self.enter_context(_SERVERS[kind]()) for kind in kinds)
        results = f"db+{self.store.url}" if isinstance(self.store, Postgres) else self.store.url
        self.settings = {"broker_url": self.broker.url, "result_backend": results}
        self.settings |= self.options.settings
        # This process is a host of its own too, for the writes that it puts by during an outage.
        self.callback(setattr, tempfile, "tempdir", tempfile.gettempdir())
        tempfile.tempdir = tempfile.mkdtemp(prefix="publisher-", dir=self.folder)
        # Makes Celery's tables, which its pool processes would race each other for.
        self.client().backend.get_state("none")
        self.callback(self._retire_all)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.replace_worker, range(len(self.workers))))

    def client(self):
        """A new app for the calling thread."""
        app = as_client(build(self.diary, self.settings))
        self.callback(app.close)
        return app

    def hold(self, slot):
        """A lock for whoever is doing something to a worker."""
        return self._slots[slot]

    def replace_worker(self, slot):
        self._retire(slot)
        # Celery's worker exits if it starts while the database of its results is away.
        for _ in range(BOOTS - 1):
            with suppress(AssertionError):
                return self._boot(slot)
        return self._boot(slot)

    def _boot(self, slot):
        name = f"worker{slot}.{next(self._boots)}@chaos"
        # As on a host of its own, a worker's temporary files outlive it but are not shared.
        temporary = self.folder / f"host{slot}"
        temporary.mkdir(exist_ok=True)
        about = {"folder": str(self.folder), "worker": name, "settings": self.settings}
        env = {"CHAOS": json.dumps(about | {"without": self.options.without})}
        env["TMPDIR"], args = str(temporary), ["--loglevel=WARNING"]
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
        for slot in range(len(self.workers)):
            self._retire(slot)
