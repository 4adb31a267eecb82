"""What the workers import."""

import json
import os
import sys

from celery import signals

from chaos.diary import Diary
from chaos.twin.tasks import build

about = json.loads(os.environ["CHAOS"])
diary = Diary(about["folder"], about["worker"])
app = build(diary, about["settings"], about["plain"])


@signals.worker_ready.connect
def announce(sender, **_):
    """Celery says this at INFO, which would add two lines to the log for every task."""
    print(f"{sender.hostname} ready.", file=sys.__stdout__, flush=True)


@signals.task_postrun.connect
def note_done(task_id, kwargs, state, **_):
    """By now Celery has stored the step's result and sent what follows it."""
    if "name" in kwargs:
        diary.write("done", flow=kwargs["flow"], step=kwargs["name"], state=state)
        if state == "RETRY":
            diary.open(f"{task_id}-retried")
