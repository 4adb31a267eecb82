"""The shop on throwaway servers, with workers and operators of either version."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import failwell
from lab.rig import close
from support import Worker, wait_for
from upgrade import console
from upgrade.release import ROOT
from upgrade.shop import build

OLD, NEW = "old", "new"
#: In seconds.
LEASE = 3


class Rig(ExitStack):
    def __init__(self, released, broker, backend):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shop-")))
        if backend == "sqlite":
            backend = f"db+sqlite:///{self.folder}/results.db?timeout=60"
        self.broker, self.backend, self.released = broker, backend, released
        self.sources = {OLD: str(released / "failwell/__init__.py"), NEW: failwell.__file__}
        self.settings = {
            "broker_url": broker,
            "result_backend": backend,
            "broker_connection_retry_on_startup": True,
            "result_chord_retry_interval": 0.2,
            "worker_lost_wait": 0.2,
            "failwell_lease": LEASE,
        }
        self.app = build(self.folder, self.settings)
        self.callback(close, self.app)
        self._console = None

    def environment(self, version, **settings):
        path = [self.released] if version == OLD else []
        return {
            "SHOP": json.dumps({"folder": str(self.folder), "settings": self.settings | settings}),
            "TMPDIR": str(self.folder),
            "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT / "tests"])),
        }

    def worker(self, version, queues, concurrency=2, **settings):
        env, args = self.environment(version, **settings), ["-Q", queues]
        worker = self.enter_context(Worker("upgrade.app", env, concurrency=concurrency, args=args))
        assert f"failwell is {self.sources[version]}\n" in worker.log()
        return worker

    def ask(self, version, *args, **options):
        """Has that version's code do one of the things in ``console.act``."""
        if version == NEW:
            return console.act(self.app, *args, **options)
        if self._console is None:
            self._console = self.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "upgrade.console"],
                    env=os.environ | self.environment(OLD),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            self.callback(self._console.kill)
            assert self.ask(OLD, "source") == self.sources[OLD]
        print(json.dumps([args, options]), file=self._console.stdin, flush=True)
        if not (answer := self._console.stdout.readline()):
            self._console = None
            raise AssertionError(f"The release failed at {args}: see the captured stderr")
        return json.loads(answer)

    def case(self, name):
        return Case(self, name)


class Case:
    """One workflow. A step's id is made from its name."""

    def __init__(self, rig, name):
        self.rig, self.name, self.app = rig, name, rig.app

    def id(self, step):
        return f"{self.name}-{step}"

    def task(self, task, **kwargs):
        return self.app.signature(f"shop.{task}", kwargs={"case": self.name, **kwargs})

    def step(self, name, queue="celery", **kwargs):
        return self.task("step", name=name, **kwargs).set(task_id=self.id(name), queue=queue)

    def watched(self, workflow, queue="celery"):
        workflow.on_error(self.task("errback"))
        failwell.on_end(workflow, self.task("ended").set(queue=queue))
        return workflow

    def break_down(self):
        (self.rig.folder / f"{self.name}.broken").touch()

    def mend(self):
        (self.rig.folder / f"{self.name}.broken").unlink()

    def diary(self, event):
        """The name in each such entry, and the version whose code wrote it."""
        path = self.rig.folder / f"{self.name}.diary"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        versions = {source: version for version, source in self.rig.sources.items()}
        entries = map(json.loads, lines)
        return [(name, versions[source]) for kind, name, source in entries if kind == event]

    def names(self, event, count=0):
        """Waits until there are at least ``count``."""
        wait_for(lambda: len(self.diary(event)) >= count, what=f"{count} {event} in {self.name}")
        return [name for name, _ in self.diary(event)]

    def report(self, version=NEW, step="X"):
        """``None`` for a run that the journal does not know."""
        return self.rig.ask(version, "report", self.id(step))

    def seen(self, check, version=NEW, step="X"):
        try:
            return wait_for(lambda: (run := self.report(version, step)) and check(run) and run)
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.report(version, step)}") from None

    def ended(self, version=NEW, step="X"):
        return self.seen(lambda run: run["state"] != "running", version, step)

    def states(self, run):
        return {step["id"].removeprefix(f"{self.name}-"): step["state"] for step in run["steps"]}

    def value(self, step):
        return self.app.AsyncResult(self.id(step)).get(timeout=60, interval=0.05)
