"""The pages of bulk actions, and the threads that drive them from this process."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from flask import Blueprint, current_app, redirect, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import NotFound

from failwell.adapters.transactions import fresh_connections
from failwell.context import AppContext, logger
from failwell.core.report import audit
from failwell.core.report.assemble import when
from failwell.core.ticket import digest, fresh
from failwell.engine.jobs import LEASE
from failwell.errors import JournalUnavailable
from failwell.operate import browse
from failwell.operate.batch import choosing, driving, record, steering, words
from failwell.operate.batch.record import Batch
from failwell.operate.browse import Cause, Listed
from failwell.operate.bulk import Action
from failwell.web.rendering import dashboard, page

routes = Blueprint("jobs", __name__)

#: In seconds. An action that is this quick shows its result without a progress page first.
_QUICK = 0.15


class Drivers:
    def __init__(self, context: AppContext) -> None:
        self._context, self._leaving = context, threading.Event()
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    def begin(self, action: Action, runs: Sequence[str], about: Cause | Batch) -> None:
        batch = steering.begin(self._context, action, runs, owner := fresh(), about)
        if batch.owner == owner:
            self._drive(batch.id, owner).join(_QUICK)

    def adopt(self, batches: Sequence[Batch]) -> None:
        """Those whose driver has gone. There may be no worker to take them up."""
        now = self._context.store.now() if batches else 0
        for batch in batches:
            if batch.held_until <= now:
                self._drive(batch.id, fresh())

    def watch(self) -> None:
        """For a process that is nothing but a dashboard. In a site, a visit has to do."""
        while True:
            with suppress(JournalUnavailable):
                self.adopt(record.listed(self._context.store, only_open=True))
            if self._leaving.wait(LEASE / 1000):
                return

    def leave(self) -> None:
        self._leaving.set()
        for thread in list(self._threads.values()):
            thread.join(5)

    def _drive(self, id: str, owner: str) -> threading.Thread:
        with self._lock:
            self._threads = {name: one for name, one in self._threads.items() if one.is_alive()}
            if id not in self._threads:
                driver = driving.Driver(self._context, id, owner)
                self._threads[id] = threading.Thread(target=self._work, args=[driver], daemon=True)
                self._threads[id].start()
            return self._threads[id]

    def _work(self, driver: driving.Driver) -> None:
        wait: int | None = 0
        while wait is not None:
            if self._leaving.wait(wait / 1000):
                with suppress(JournalUnavailable):
                    driver.let_go()
                return
            try:
                with fresh_connections():
                    wait = driver.advance()
            except JournalUnavailable:
                wait = 1000
            except Exception:
                logger.exception("Could not carry on the bulk action %s", driver.id)
                return


def drivers() -> Drivers:
    found: Drivers = current_app.extensions["failwell.drivers"]
    return found


def person() -> str:
    return request.remote_user or audit.system_user()


@routes.app_template_global()
def under_way() -> list[Batch]:
    found = record.listed(dashboard().context.store, only_open=True)
    drivers().adopt(found)
    return [batch for batch in found if not batch.ended]


@routes.app_template_global()
def no_worker() -> bool:
    return not dashboard().context.store.workers()


@routes.app_context_processor
def _helpers() -> dict[str, object]:
    return {"words": words, "when": when}


@routes.get("/actions")
def index() -> str:
    return page("acting/jobs.html", batches=record.listed(dashboard().context.store))


def _batch(id: str) -> Batch:
    if found := id.isalnum() and record.read(dashboard().context.store, id):
        return found
    raise NotFound("No bulk action has that id. The latest are kept for a day.")


class Sample(NamedTuple):
    counted: words.Count
    runs: list[Listed]


@routes.get("/actions/<id>")
def job(id: str) -> str:
    context, batch = dashboard().context, _batch(id)
    samples = []
    for count in words.counts(batch):
        if count.runs and count.mark in record.ACTED:
            ids = record.runs_at(context.store, id, batch.positions(count.mark)[: record.SAMPLE])
            if runs := browse.listed(context, context.store.heads([*ids.values()])):
                samples.append(Sample(count, runs))
    return page(
        "acting/job.html",
        batch=batch,
        samples=sorted(samples, key=lambda one: one.counted.mark == record.DONE),
        on_trial=driving.is_on_trial(batch),
        left=choosing.extent(context, batch.cause).runs,
        undone=_undoing(batch)[1],
        marks=record,
        patience=driving.PATIENCE / 1000,
    )


def _undoing(batch: Batch, tries: int = 0) -> tuple[str, Batch | None]:
    """The id of a dismissal's undo, and that undo if it has begun. A stopped one is tried anew."""
    found = record.read(dashboard().context.store, id := digest(batch.id, str(tries), size=8))
    return _undoing(batch, tries + 1) if found and found.stopped else (id, found)


@routes.post("/actions/<id>/<any(stop, go, undo):what>")
def steer(id: str, what: str) -> ResponseReturnValue:
    context, batch = dashboard().context, _batch(id)
    if what == "go":
        record.change(context.store, id, Batch.keep_going)
    elif what == "stop":
        steering.stop(context, id, f"{person()} stopped it.")
    else:
        id, _ = _undoing(batch)
        runs = steering.dismissed_by(context, batch)
        drivers().begin(Action("restore", by=person(), id=id, undoes=batch.id), runs, batch)
    return redirect(url_for(".job", id=id), 303)
