"""The tasks, which write down all that they do, and the canvases that are made of them."""

import os
import signal
import sys
import threading
import time

from celery import Celery, chain, chord, group

import failwell
from chaos.flows import (
    BAD_ITEM,
    DEFAULT,
    HANDLER,
    ITEMS,
    TIME_LIMIT,
    UNDO,
    Step,
    compute,
    task_id,
)
from failwell.engine.step.attempt import Attempt

#: In seconds: for each item of a loop, so that its first ones are too old to be repeated.
_ITEM = 0.06
_LIMITS = {"soft-limit": "soft_time_limit", "hard-limit": "time_limit"}
#: The workflow for which a thread has just called an errback.
calling = threading.local()


def die(diary, kind):
    now = time.time()
    diary.write("fault", kind=kind, since=now, until=now)
    os.kill(os.getpid(), signal.SIGKILL)


def build(diary, settings):
    app = Celery("chaos", set_as_current=False)
    app.conf.update(settings)
    failwell.install(app)
    late = {"acks_late": True, "reject_on_worker_lost": True}

    def step(self, value=None, *, flow, name, trait, times, nap=0, heirs=(), copied=False):
        about = {"flow": flow, "step": name}
        # A slow step whose loss would leave others waiting is the best thing for a fault to hit.
        bait = nap >= 0.2 and trait == "plain" and bool(self.request.chain) and not self.acks_late
        diary.write("start", **about, **_arrival(self), input=value, bait=bait)
        time.sleep(nap)
        if trait == "waits":
            diary.wait_at(flow)
        outcome = _behave(self, diary, about, _fate(self, diary, flow, trait, times), trait)
        diary.write("end", **about, outcome=outcome)
        if heirs:
            first, *rest = (app.signature(heir) for heir in heirs)
            return self.replace(chain(first.clone((value,)), *rest))
        return compute(name, value) if outcome in ("ok", "partial") else _go_wrong(self, outcome)

    app.task(name="step", bind=True, shared=False)(step)
    app.task(name="late_step", bind=True, shared=False, **late)(step)

    @app.task(name="errback", shared=False)
    def errback(request, error, traceback, flow):
        diary.write("errback", flow=flow, id=request.id, error=repr(error)[:200])
        calling.flow = flow

    # Acknowledged late, as a handler that matters would be, so no crash excuses a missing call.
    @app.task(name=HANDLER, bind=True, shared=False, **late)
    def on_end(self, summary, flow):
        # A handler is a run of its own. Copies of its message share that, but not a task id.
        about = {"state": summary["state"], "call": Attempt.current().delivery.ticket.run}
        diary.write("start", flow=flow, step=HANDLER, **_arrival(self), **about)

    return app


def _arrival(task):
    """``unrecorded`` says that the journal did not answer this run's claim.

    ``resumed`` is the time of the resume from which its message stems.
    """
    attempt = Attempt.current()
    resumed = {"resumed": at / 1000} if (at := attempt.delivery.ticket.resumed) else {}
    return {"retries": task.request.retries, "unrecorded": attempt.verdict is None, **resumed}


def _fate(task, diary, flow, trait, times):
    """What goes wrong this time, if anything."""
    fate = trait.removeprefix("loop-")
    if fate == "retries":
        return None if task.request.retries else fate
    if fate in ("plain", "waits", "replaces"):
        return None
    return None if fate != "allowed" and diary.is_open(f"{flow}-mended-{times}") else fate


def _behave(task, diary, about, fate, trait):
    if trait.startswith("loop"):
        return _loop(task, diary, about, fate)
    if fate == "dies":
        die(diary, "step-dies")
    if fate in _LIMITS:
        for _ in range(600 * TIME_LIMIT):  # In pieces, so that a pause does not use the time up.
            time.sleep(0.1)
        return "unlimited"
    return fate or "ok"


def _loop(task, diary, about, fate):
    journal = Attempt.current().journal
    loop = failwell.each(range(ITEMS), checkpoint=True)
    for item in loop:
        with item as number:
            away = journal.down
            time.sleep(_ITEM)
            if number == BAD_ITEM and fate == "dies":
                die(diary, "step-dies")
            if number == BAD_ITEM and fate == "retries":
                diary.write("end", **about, outcome=fate)
                _go_wrong(task, fate)
            if number == BAD_ITEM and fate:
                raise ValueError("not mended yet")
            diary.write("item", **about, item=number, unrecorded=away or journal.down)
    return "partial" if loop.failed else "ok"


def _go_wrong(task, outcome):
    if outcome == "retries":
        raise task.retry(countdown=0.2)
    if outcome == "stops":
        raise failwell.Stop("not mended yet")
    if outcome == "exits":
        sys.exit(3)
    raise ValueError("not mended yet")


def canvas_of(app, flow, edition=0):
    def signature(step, **extra):
        about = {"flow": flow.number, "name": step.name, "trait": step.trait, "times": step.times}
        about |= {"nap": step.nap, "copied": step.copied} | extra
        one = app.signature("late_step" if step.acks_late else "step", kwargs=about)
        one.set(task_id=task_id(flow.number, step.heir_of or step.name, edition))
        if step.countdown:
            one.set(countdown=step.countdown)
        if step.is_limited:
            one.set(**{_LIMITS[step.trait]: TIME_LIMIT})
        if step.undo:
            # Not mended by the roll-back itself, but by a resume of it.
            undo = {"flow": flow.number, "name": UNDO + step.name, "trait": step.undo, "times": 2}
            return failwell.undoable(one, app.signature("step", kwargs=undo))
        return failwell.allow_failure(one, DEFAULT) if step.trait == "allowed" else one

    def make(node):
        if isinstance(node, Step):
            return signature(node)
        kind, *parts = node
        if kind == "replace":
            return signature(parts[0], heirs=[dict(signature(heir)) for heir in parts[1:]])
        made = [make(part) for part in parts]
        if kind == "chord":
            return chord(made[:-1], made[-1], app=app)
        return chain(*made, app=app) if kind == "chain" else group(made, app=app)

    workflow, about = make(flow.tree), {"flow": flow.number}
    workflow.link_error(app.signature("errback", kwargs=about))
    return failwell.on_end(workflow, app.signature(HANDLER, kwargs=about))
