"""What the workers import. It writes down what happens around the tasks."""

import gc
import json
import os
import random
import re
import sys
import threading
import time
from contextlib import suppress
from functools import partial

from celery import signals

from chaos import guards
from chaos.diary import Diary
from chaos.flows import HANDLER, POLL
from chaos.tasks import build, calling, die
from failwell import points
from failwell.store.guard import Journal

#: Moments that a kill from outside would seldom hit, and how often a pool process dies there.
RISKS = {"before closing": 0.001, "after publishing": 0.001, "before finishing": 0.001}
RISKS |= {"before handlers": 0.001, "after a handler": 0.001, "before failing a chord": 0.01}
RISKS |= {"before undoing": 0.01, "after an undo": 0.01}

about = json.loads(os.environ["CHAOS"])
diary = Diary(about["folder"], about["worker"])
sending, dice = threading.local(), random.SystemRandom()
app = build(diary, about["settings"])
if about["without"]:
    guards.GUARDS[about["without"]]()


@signals.worker_ready.connect
def announce(sender, **_):
    """Celery says this at INFO, which would add two lines to the log for every task."""
    diary.write("ready")
    # These only make the many new pool processes cheaper. Each would import them for itself.
    with suppress(ImportError):
        import cffi.cparser  # noqa: F401
    import failwell.loops.loop  # noqa: F401

    gc.freeze()
    print(f"{sender.hostname} ready.", file=sys.__stdout__, flush=True)


def _whose(task, task_id, args, kwargs):
    if task == "celery.chord_unlock":
        flow = int(re.search(r'"flow": (\d+)', json.dumps((args, kwargs), default=repr))[1])
        return {"flow": flow, "step": POLL, "id": task_id}
    if "flow" in kwargs:
        return {"flow": kwargs["flow"], "step": kwargs.get("name", HANDLER), "id": task_id}
    return None


# These tell a message that the broker lost from one that was never sent.


@signals.before_task_publish.connect
def note_sending(**_):
    sending.since = time.time()


@signals.after_task_publish.connect
def note_sent(headers, body, **_):
    if whose := _whose(headers["task"], headers["id"], body[0], body[1]):
        diary.write("sent", **whose, since=sending.since)


@signals.task_received.connect
def note_received(request, **_):
    if whose := _whose(request.name, request.id, request.args, request.kwargs):
        diary.write("received", **whose)
        if request.kwargs.get("copied") and not diary.is_open(gate := f"{request.id}-copied"):
            diary.open(gate)
            diary.write("copied", **whose)
            _send_again(request.message)


def _send_again(message):
    """The same bytes once more, as after a publish that was repeated for want of an answer."""
    same = {"content_type": message.content_type, "content_encoding": message.content_encoding}
    same |= {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
    with suppress(Exception), app.producer_or_acquire() as producer:
        producer.publish(message.body, routing_key="celery", headers=message.headers, **same)


# These show when a process had a message in hand, and what it could not tell the journal.


@signals.worker_process_init.connect
def watch_pool_process(**_):
    for task in app.tasks.values():
        # Setting ``__trace__`` would put this inside failwell's own wrapper, and after the claim.
        vars(task)["_failwell_trace"] = _watched(task.name, task.__trace__)
    for point, risk in RISKS.items():
        points.arm(point, partial(_reach, point, risk))


def _watched(name, trace):
    def watched(task_id, args, kwargs, request=None):
        if not (whose := _whose(name, task_id, args, kwargs)):
            return trace(task_id, args, kwargs, request)
        diary.write("taken", **whose)
        answer = trace(task_id, args, kwargs, request)
        diary.write("done", **whose)
        return answer

    return watched


def _reach(point, risk):
    # A step has closed, so a death from here on is no reason to call its errback again.
    if point == "before finishing" and "flow" in vars(calling):
        diary.write("heard", flow=vars(calling).pop("flow"))
    if dice.random() < risk and diary.is_open("storm"):
        die(diary, "kill-between-writes")


def _note_spooling(journal, writes, keep=Journal.keep):
    diary.write("spooled", id=json.loads(writes[-1].record)["id"])
    keep(journal, writes)


Journal.keep = _note_spooling
points.arm("before finishing", partial(_reach, "before finishing", 0))
