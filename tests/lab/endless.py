"""The lab's app, with a task that goes round until it is told to end."""

import json
import os

from celery import chord
from celery.exceptions import Ignore

from lab.app import app
from lab.diary import Diary

diary = Diary(json.loads(os.environ["LAB"])["folder"])


@app.task(name="lab.rest")
def rest(*_):
    return None


@app.task(name="lab.again", bind=True)
def again(self, *, case, way, number=0):
    diary.write(case, "round", name=number)
    if diary.is_set(case, "end"):
        return "ended"
    following = self.si(case=case, way=way, number=number + 1)
    if way == "resend":
        following.apply_async(task_id=self.request.id, chain=self.request.chain)
        raise Ignore
    ways = {"replace": following, "chain": rest.si() | following}
    return self.replace(ways.get(way) or chord([rest.si(), rest.si()], following))
