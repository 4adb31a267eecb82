"""An app that both the release and today's source can serve. It uses only public names.

The fixtures hold its messages and checkpoints. So do not rename a task or a parameter, or edit the
line that calls ``each``, by which a loop is known.
"""

import json
import os
import signal
import time
from pathlib import Path

from celery import Celery

import failwell


class Boom(Exception):
    pass


def build(folder, settings):
    folder = Path(folder)
    app = Celery("shop", set_as_current=False)
    failwell.install(app)
    app.conf.update(settings)

    def note(case, event, name):
        # One write in append mode, so that processes never interleave.
        with (folder / f"{case}.diary").open("ab", buffering=0) as diary:
            diary.write(json.dumps([event, name, failwell.__file__]).encode() + b"\n")

    def broken(case):
        return (folder / f"{case}.broken").exists()

    @app.task(name="shop.step", bind=True, shared=False)
    def step(self, *inputs, case, name, fault=None, seconds=0):
        note(case, "start", name)
        time.sleep(seconds)
        while fault == "hang" and broken(case):
            time.sleep(0.05)
        if broken(case):
            if fault == "raise":
                raise Boom("it broke")
            if fault == "stop":
                raise failwell.Stop("access revoked")
            if fault == "retry":
                raise self.retry(countdown=600)
            if fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
        return f"{name}({', '.join(map(str, inputs))})".replace("'", "")

    @app.task(name="shop.loop", shared=False)
    def loop(*, case, max_failures):
        for item in failwell.each("pqrs", checkpoint=True, max_failures=max_failures):
            with item as key:
                note(case, "start", key)
                if key == "r" and broken(case):
                    raise Boom("a bad item")
        return "looped"

    @app.task(name="shop.errback", shared=False)
    def errback(request, exc, traceback, *, case):
        note(case, "errback", type(exc).__name__)

    @app.task(name="shop.ended", shared=False)
    def ended(summary, *, case):
        note(case, "ended", summary["state"])

    return app
