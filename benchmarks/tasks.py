"""The tasks that are measured. Plain Celery and failwell run the same ones."""

import os
import resource
import sys
import time
from pathlib import Path

from celery import Celery, signals

import failwell
from benchmarks import payments


def build(folder, settings, install, watched=False):
    app = Celery("bench", set_as_current=False)
    app.conf.update(settings)
    if watched:
        app.conf.task_routes = [_route]
        signals.before_task_publish.connect(_trace)
    if install:
        failwell.install(app)
    _add_tasks(app, folder, install)
    return app


def _add_tasks(app, folder, install):
    # One byte for each step, so that the harness sees progress without asking a measured server.
    marks = os.open(Path(folder, "marks"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @app.task(name="noop", shared=False)
    def noop(value=None):
        os.write(marks, b".")

    @app.task(name="nap", shared=False)
    def nap(value=None):
        time.sleep(0.06)
        os.write(marks, b".")

    @app.task(name="fragile", shared=False)
    def fragile(value=None):
        os.write(marks, b".")
        if not Path(folder, "mended").exists():
            raise ValueError("not mended yet")

    @app.task(name="shop.billing.tasks.charge_card", shared=False)
    def charge_card(order_id, currency):
        os.write(marks, b".")
        if not Path(folder, "mended").exists():
            payments.charge_order(order_id, currency)

    for name in ("reserve_stock", "send_receipt"):

        @app.task(name=f"shop.orders.tasks.{name}", shared=False)
        def pass_on(order_id):
            os.write(marks, b".")
            return order_id

    @app.task(name="leave", shared=False)
    def leave(value=None):
        os.write(marks, b".")
        raise (failwell.Stop if install else ValueError)("nothing to do")

    @app.task(name="loop", shared=False)
    def loop(items, style):
        users = (f"user-{number}" for number in range(items))
        peak, started = _peak_memory(), time.perf_counter()
        seen = _bare(users) if style == "bare" else _each(users, style == "checkpoint")
        seconds = time.perf_counter() - started
        return {"seen": seen, "seconds": seconds, "memory": _peak_memory() - peak}


def _route(name, args, kwargs, options, task=None, **_):
    return {"queue": "celery"}


def _trace(headers, **_):
    headers["trace"] = "0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331"


def _bare(users):
    seen = 0
    for user in users:
        seen += bool(user)
    return seen


def _each(users, checkpoint):
    seen = 0
    for item in failwell.each(users, checkpoint=checkpoint):
        with item as user:
            seen += bool(user)
    return seen


def _peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
