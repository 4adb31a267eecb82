"""Tasks that book and unbook in the diary, which is the ledger. None of them is safe to repeat."""

import os
import signal
import time
import uuid

from celery import Celery, chain, chord

import failwell


class Declined(Exception):
    pass


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def build(diary, settings):
    app = Celery("ledger", set_as_current=False)
    app.conf.update(settings)
    failwell.install(app)

    def work(task, event, flow, name, fate, seconds, receipt):
        """A fate strikes only the first time."""
        about = {"flow": flow, "name": name, "id": task.request.id}
        diary.write(f"to {event}", **about)
        fate = None if diary.is_open(gate := f"{event}-{flow}-{name}") else fate
        diary.open(gate)
        time.sleep(seconds)
        if fate == "fail":
            raise Declined(name)
        if fate == "retry":
            raise task.retry(countdown=0.05)
        if fate == "die before":
            die()
        diary.write(event, receipt=receipt, **about)
        if fate == "die after":
            die()
        time.sleep(seconds)
        return receipt

    @app.task(name="book", bind=True, shared=False)
    def book(self, *_, flow, name, fate, seconds):
        return work(self, "book", flow, name, fate, seconds, uuid.uuid4().hex)

    @app.task(name="unbook", bind=True, shared=False)
    def unbook(self, receipt, *, flow, name, fate, seconds):
        work(self, "unbook", flow, name, fate, seconds, receipt)

    @app.task(name="unfold", bind=True, shared=False)
    def unfold(self, *_, flow, shape):
        diary.write("to unfold", flow=flow)
        return self.replace(signature(app, flow, shape))

    @app.task(name="ended", shared=False)
    def ended(summary, *, flow):
        diary.write("ended", flow=flow, state=summary["state"])

    return app


def signature(app, flow, shape):
    """``flows.py`` says what a shape is."""
    if shape["kind"] == "step":
        made = app.signature("book", kwargs={"flow": flow, **shape["call"]})
    elif shape["kind"] == "replace":
        made = app.signature("unfold", kwargs={"flow": flow, "shape": shape["parts"][0]})
    else:
        parts = [signature(app, flow, part) for part in shape["parts"]]
        is_chord = shape["kind"] == "chord"
        made = chord(parts[:-1], parts[-1], app=app) if is_chord else chain(*parts, app=app)
    if undo := shape.get("undo"):
        return failwell.undoable(made, app.signature("unbook", kwargs={"flow": flow, **undo}))
    return made
