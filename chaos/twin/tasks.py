"""The tasks, which write down what they do, and the canvases that are made of them."""

import time

from celery import Celery, chain, chord, group

from chaos.flows import Step, compute

#: The fields of a step that its message carries, where they are set.
_CARRIED = ("name", "trait", "acks_late", "nap", "countdown", "queue", "gate")


def build(diary, settings, plain):
    app = Celery("twin", set_as_current=False)
    app.conf.update(settings)
    if not plain:
        import failwell  # A process without failwell does not even import it.

        failwell.install(app)

    def step(self, value=None, *, flow, name, trait, nap=0, gate="", heir=None, after=""):
        about = {"flow": flow, "step": name, "retries": self.request.retries, "gate": gate}
        diary.write("start", **about, input=value, id=self.request.id)
        time.sleep(nap)
        for one in filter(None, (gate, after)):
            diary.wait_at(one)
        if trait == "retries" and not self.request.retries:
            # Plain Celery stores RETRY after it has sent the retry, perhaps over that one's result.
            wait = {"after": f"{self.request.id}-retried"} if plain else {}
            raise self.retry(kwargs=self.request.kwargs | wait, countdown=0.2)
        if heir:
            return self.replace(_make(app, flow, heir, (value,)))
        return compute(name, value)

    app.task(name="step", bind=True, shared=False)(step)
    app.task(name="late_step", bind=True, shared=False, acks_late=True)(step)

    @app.task(name="errback", shared=False)
    def errback(request, error, traceback, flow):
        diary.write("errback", flow=flow, id=request.id, error=repr(error)[:300])

    return app


def as_json(node):
    if isinstance(node, Step):
        return {name: value for name in _CARRIED if (value := getattr(node, name))}
    return [node[0], *map(as_json, node[1:])]


def canvas_of(app, number, tree):
    workflow = _make(app, number, tree)
    workflow.link_error(app.signature("errback", kwargs={"flow": number}))
    return workflow


def _make(app, number, node, args=()):
    """``args`` go to the first steps."""
    if isinstance(node, dict):
        kwargs = node | {"flow": number}
        task = "late_step" if kwargs.pop("acks_late", False) else "step"
        options = {name: kwargs.pop(name) for name in ("countdown", "queue") if name in kwargs}
        return app.signature(task, args, kwargs, options)
    kind, first, *rest = node
    if kind == "replace":
        return _make(app, number, first | {"heir": rest[0]}, args)
    if kind == "chain":
        later = (_make(app, number, part) for part in rest)
        return chain(_make(app, number, first, args), *later, app=app)
    members = [first, *rest] if kind == "group" else [first, *rest[:-1]]
    header = [_make(app, number, member, args) for member in members]
    if kind == "group":
        return group(header, app=app)
    return chord(header, _make(app, number, rest[-1]), app=app)
