"""For a worker's ``imports``. It also arms that worker's processes."""

import json
import os
import signal
import time

from celery import shared_task, states
from celery.backends.base import Backend

from lab.diary import Diary

_store_result, _time = Backend.store_result, time.time


def store_and_maybe_die(self, task_id, result, state, *args, **kwargs):
    stored = _store_result(self, task_id, result, state, *args, **kwargs)
    if state == states.SUCCESS and task_id.endswith("-dies"):
        os.kill(os.getpid(), signal.SIGKILL)
    return stored


Backend.store_result = store_and_maybe_die


@shared_task(name="lab.set_clock")
def set_clock(*_, ahead, case, name):
    time.time = lambda: _time() + ahead
    return name


@shared_task(name="lab.raise_text")
def raise_text(*_, text, case, name):
    raise ValueError(text)


@shared_task(name="lab.show_message", bind=True)
def show_message(self, *_, case, name):
    """Writes down the message as this worker got it, and fails until its case is mended."""
    diary, request = Diary(json.loads(os.environ["LAB"])["folder"]), self.request
    headers = {str(key): repr(value) for key, value in (request.headers or {}).items()}
    seen = {"properties": {key: repr(value) for key, value in request.properties.items()}}
    diary.write(case, "message", headers=headers, compression=request.get("compression"), **seen)
    if not diary.is_set(case, "mended"):
        raise ValueError("it broke")
    return name
