"""The tasks, which write down all that they do, and the canvases that are made of them."""

import sys
import time

from celery import Celery, chain, chord, group
from celery.exceptions import Ignore

import failwell
from chaos.flows import DEFAULT, Step, compute, task_id


def build(diary, settings, plain):
    app = Celery("chaos", set_as_current=False)
    app.conf.update(settings)
    if not plain:
        failwell.install(app)
    late = {"acks_late": True, "reject_on_worker_lost": True}

    def step(self, value=None, *, flow, name, trait, nap, heirs=()):
        about = {"flow": flow, "step": name, "retries": self.request.retries}
        # A slow step whose loss would leave others waiting is the best thing for a fault to hit.
        bait = nap >= 0.2 and trait == "plain" and bool(self.request.chain) and not self.acks_late
        diary.write("start", **about, input=value, bait=bait, redelivered=_redelivered(self))
        time.sleep(nap)
        if trait == "waits":
            diary.wait_at(flow)
        outcome = _outcome(trait, self.request.retries, diary.mended)
        result = None if outcome != "ok" else value if heirs else compute(name, value)
        diary.write("end", **about, outcome=outcome, value=result)
        if heirs:
            first, *rest = (app.signature(heir) for heir in heirs)
            return self.replace(chain(first.clone((value,)), *rest))
        return result if outcome == "ok" else _go_wrong(self, outcome, plain)

    app.task(name="step", bind=True, shared=False)(step)
    app.task(name="late_step", bind=True, shared=False, **late)(step)

    @app.task(name="errback", shared=False)
    def errback(request, error, traceback, flow):
        diary.write("errback", flow=flow, id=request.id, error=repr(error)[:200])

    # Acknowledged late, as a handler that matters would be, so no crash excuses a missing call.
    @app.task(name="on_end", bind=True, shared=False, **late)
    def on_end(self, summary, flow):
        about = {"state": summary["state"], "cause": summary["cause"]}
        diary.write("on_end", flow=flow, **about, redelivered=_redelivered(self))

    return app


def _redelivered(task):
    return bool((task.request.delivery_info or {}).get("redelivered"))


def _outcome(trait, retries, mended):
    if trait == "allowed" or (trait == "retries" and not retries):
        return trait
    return trait if trait in ("fails", "exits", "stops") and not mended else "ok"


def _go_wrong(task, outcome, plain):
    """Plain Celery gets the nearest thing that it has to a stop and to an allowed failure."""
    if outcome == "retries":
        raise task.retry(countdown=0.2)
    if outcome == "stops":
        raise Ignore if plain else failwell.Stop("not mended yet")
    if outcome == "exits":
        sys.exit(3)
    if outcome == "allowed" and plain:
        return DEFAULT
    raise ValueError("not mended yet")


def canvas_of(app, flow, plain, edition=0):
    def signature(step, **extra):
        about = {"flow": flow.number, "name": step.name, "trait": step.trait, "nap": step.nap}
        one = app.signature("late_step" if step.acks_late else "step", kwargs=about | extra)
        one.set(task_id=task_id(flow.number, step.heir_of or step.name, edition))
        allowed = step.trait == "allowed" and not plain
        return failwell.allow_failure(one, DEFAULT) if allowed else one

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
    return workflow if plain else failwell.on_end(workflow, app.signature("on_end", kwargs=about))
