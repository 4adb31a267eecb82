"""What a desk's workers add to the lab's app."""

import json
import os

from apps.front_ends import HOSTILE
from failwell.signals import cause_opened
from lab.app import app
from lab.diary import Diary

diary = Diary(json.loads(os.environ["LAB"])["folder"])


def call_upstream(*inputs, case, number=0, message=None, gate=None, password=None):
    """Fails with an exception named after its case, so that each case has a cause of its own."""
    if not diary.is_set(case, "mended"):
        raise type(case, (Exception,), {})(message or f"order {number} was refused at {id(case)}")
    diary.write(case, "start", name=number)
    if gate:
        diary.wait_until_set(case, gate)
    diary.write(case, "done", name=number)


app.task(call_upstream, name="lab.upstream", shared=False)
app.task(call_upstream, name=f"lab.{HOSTILE}", shared=False)


@cause_opened.connect
def alert(cause, run_id, **_):
    diary.write(cause["type"], "alert", cause=cause, run=run_id)
