"""One app on throwaway servers, seen from the test's side."""

import itertools
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

import failwell
from lab.diary import Diary
from lab.tasks import build
from support import Worker, wait_for
from support.sessions import sessions_of

DEFAULTS = {
    "broker_connection_retry_on_startup": True,
    "result_chord_retry_interval": 0.2,
    "result_chord_join_timeout": 1,
    "worker_lost_wait": 0.2,
    "worker_prefetch_multiplier": 1,
    "failwell_lease": "3s",
}


class Lab(ExitStack):
    #: In seconds: how long to wait for a run.
    patience = 90

    def __init__(self, broker, backend=None, **settings):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="lab-")))
        if backend == "sqlite":
            backend = f"db+sqlite:///{self.folder}/results.db?timeout=60"
        self.settings = DEFAULTS | {"broker_url": broker, "result_backend": backend} | settings
        self.diary = Diary(self.folder)
        self.app = self.new_app()
        self._cases, self._workers = itertools.count(), []

    def new_app(self, install=True, name="lab", **settings):
        """As another process would have it: it shares nothing with the one that published."""
        app = build(self.folder, self.settings | settings, install, name)
        if sessions := sessions_of(app.backend):
            # Outside a pool process Celery makes a new engine for every query, which is slow.
            sessions.forked = True
        self.callback(close, app)
        return app

    def environment(self, settings=None, install=True):
        """For a process that imports ``lab.app``."""
        settings = self.settings | {"lab_is_worker": True} | (settings or {})
        lab = {"folder": str(self.folder), "settings": settings, "install": install}
        tests = str(Path(__file__).parent.parent)
        # Its own temporary folder, so that the writes it puts by are thrown away with the lab.
        return {"LAB": json.dumps(lab), "TMPDIR": str(self.folder), "PYTHONPATH": tests}

    def worker(self, install=True, settings=None, **options):
        env = self.environment(settings, install)
        self._workers.append(self.enter_context(Worker("lab.app", env=env, **options)))
        return self._workers[-1]

    @staticmethod
    def processes(worker):
        return {child.pid for child in psutil.Process(worker.pid).children()}

    def redeliver(self):
        """What a Redis broker does once the visibility timeout has passed."""
        with self.app.connection(transport_options={"visibility_timeout": 0.001}) as connection:
            channel = connection.default_channel
            channel.client.delete(channel.unacked_mutex_key)
            channel.qos.restore_visible(interval=1, num=100)

    def case(self, label="case"):
        return Case(self, f"{label}{next(self._cases)}")

    def report(self, reference):
        return failwell.report(reference, app=self.app)

    def seen(self, reference, check=lambda run: True, timeout=None):
        """The run's report, once it is as ``check`` wants it."""
        last = [None]

        def look():
            try:
                last[0] = self.report(reference)
            except (failwell.UnknownRun, failwell.JournalUnavailable):
                return None
            return check(last[0]) and last[0]

        try:
            return wait_for(look, timeout or self.patience, f"the run of {reference}")
        except AssertionError as error:
            logs = [
                f"{one.name}, exit {one.returncode}: {one.log()[-4000:]}" for one in self._workers
            ]
            raise AssertionError("\n".join(map(str, [error, last[0], *logs]))) from None

    def ended(self, reference, timeout=None):
        return self.seen(reference, lambda run: run.state != "running", timeout)

    def resume(self, reference, **options):
        return failwell.resume(reference, app=self.app, **options)

    def cancel(self, reference, **options):
        return failwell.cancel(reference, app=self.app, **options)


def close(app):
    """A result that is collected later must not call a server that has gone."""
    if consumer := getattr(app.backend, "result_consumer", None):
        consumer.cancel_for = lambda task_id: None
    if (context := getattr(app, "failwell_context", None)) and vars(context).get("journal"):
        context.journal.disconnect()
    app.close()


class Case:
    """One workflow's steps, and what they did."""

    def __init__(self, lab, name):
        self.lab, self.name, self.diary, self.app = lab, name, lab.diary, lab.app

    def id(self, step):
        return f"{self.name}-{step}"

    def task(self, task, *args, **kwargs):
        return self.app.signature(f"lab.{task}", args, {"case": self.name, **kwargs})

    def step(self, name, fault=None, task="step", **kwargs):
        extra = {"fault": fault} if fault else {}
        return self.task(task, name=name, **extra, **kwargs).set(task_id=self.id(name))

    def steps(self, names):
        return [self.step(name) for name in names]

    def errback(self, **kwargs):
        return self.task("errback", **kwargs)

    def result(self, step):
        return self.app.AsyncResult(self.id(step))

    def events(self, event):
        return self.diary.read(self.name, event)

    def names(self, event):
        return self.diary.names(self.name, event)

    def wait(self, event, count=1):
        what = f"{count} of {event} in {self.name}"
        wait_for(lambda: len(self.events(event)) >= count, self.lab.patience, what)
        return self.events(event)

    def wait_started(self, step):
        wait_for(lambda: step in self.names("start"), what=f"the start of {self.id(step)}")

    def open(self, gate="go"):
        self.diary.set(self.name, gate)

    def mend(self, step=None):
        self.diary.set(self.name, f"mended-{step}" if step else "mended")

    def states(self, run):
        return {step.id.removeprefix(f"{self.name}-"): step.state for step in run.steps}
