"""What the workers import."""

import json
import os
import sys
import threading
import time

from celery import signals

from chaos import guards
from chaos.diary import Diary
from chaos.tasks import build

about = json.loads(os.environ["CHAOS"])
diary = Diary(about["folder"], about["worker"])
sending = threading.local()
app = build(diary, about["settings"], about["plain"])
if about["without"]:
    guards.GUARDS[about["without"]]()


@signals.worker_ready.connect
def announce(sender, **_):
    """Celery says this at INFO, which would add two lines to the log for every task."""
    diary.write("ready")
    print(f"{sender.hostname} ready.", file=sys.__stdout__, flush=True)


# These tell a message that the broker lost from one that was never sent.


@signals.before_task_publish.connect
def note_sending(**_):
    sending.since = time.time()


@signals.after_task_publish.connect
def note_sent(headers, body, **_):
    note_message("sent", headers["task"], headers["id"], body[1], since=sending.since)


@signals.task_received.connect
def note_received(request, **_):
    note_message("received", request.name, request.id, request.kwargs)


def note_message(event, task, task_id, kwargs, **more):
    if "flow" in kwargs:
        diary.write(event, flow=kwargs["flow"], step=kwargs.get("name", task), id=task_id, **more)
