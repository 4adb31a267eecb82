"""The servers, workers and senders of a twin run."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from chaos.clients import as_client
from chaos.cluster import ROOT
from chaos.diary import Diary
from chaos.twin.sender import Sender
from chaos.twin.servers import Host
from chaos.twin.tasks import build
from support import Postgres, RabbitMQ, Redis, Worker

WORKERS, PROCESSES = 3, 5
#: Where the journal lives: in the results' server, as by default, or in one of its own.
JOURNALS = ("results", "separate")


@dataclass(frozen=True)
class Options:
    setup: str
    journal: str
    workflows: int
    seed: int
    plain: bool
    smoke: bool


def queue_of(slot):
    """Each worker also has a queue to itself, by which a step can be aimed at it."""
    return f"host{slot}"


class Cluster(ExitStack):
    def __init__(self, options, folder):
        super().__init__()
        self.options, self.folder, self.diary = options, folder, Diary(folder)
        self.hosts, self.workers = {}, {}
        #: The slot whose worker has been rolled back to plain Celery.
        self.rolled_back = None
        self._boots = itertools.count(1)

    def start(self):
        options = self.options
        broker, store = (Redis, Redis) if options.setup == "redis" else (RabbitMQ, Postgres)
        kinds = {"broker": broker, "results": store}
        kinds |= {"journal": store} if options.journal == "separate" else {}
        for role, kind in kinds.items():
            self.hosts[role] = self.enter_context(Host(kind))
            self.hosts[role].start()
        urls = {role: host.server.url for role, host in self.hosts.items()}
        self.settings = {
            "broker_url": urls["broker"],
            "result_backend": urls["results"] if store is Redis else f"db+{urls['results']}",
        }
        self.settings |= {"failwell_backend": urls["journal"]} if "journal" in urls else {}
        # Makes Celery's tables, which its pool processes would race each other for.
        self.client().backend.get_state("none")
        self.senders = {
            plain: self.enter_context(Sender(self.folder, self.settings, plain))
            for plain in {True, options.plain}
        }
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self.start_worker, range(WORKERS)))

    def client(self):
        """A new app for the calling thread."""
        app = as_client(build(self.diary, self.settings, self.options.plain))
        self.callback(app.close)
        return app

    def send(self, order):
        sender = self.senders[order.plain_sender or self.options.plain]
        if not order.gate:
            return sender.send(order)
        self.diary.shut(order.gate)
        try:
            return sender.send(order)
        finally:
            self.diary.open(order.gate)

    def start_worker(self, slot):
        plain = self.options.plain or slot == self.rolled_back
        name = f"worker{slot}.{next(self._boots)}@{'plain' if plain else 'failwell'}"
        temporary = self.folder / f"host{slot}"
        temporary.mkdir(exist_ok=True)
        about = {"folder": str(self.folder), "worker": name, "settings": self.settings}
        env = {"CHAOS": json.dumps(about | {"plain": plain}), "TMPDIR": str(temporary)}
        args = ["--loglevel=WARNING", f"--queues=celery,{queue_of(slot)}"]
        worker = Worker("chaos.twin.app", env, "prefork", PROCESSES, args, ROOT, name=name)
        self.callback(self._retire, worker)
        self.workers[slot] = worker

    def _retire(self, worker):
        worker.kill()
        (self.folder / f"{worker.name}.log").write_text(worker.log())
