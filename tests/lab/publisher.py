"""Sends workflows of the members s, t and u, each from a process that meets its fate at u.

Each argument is a case, a shape and a fate, joined by colons. A shape is a group or a chord: it
may be ``lazy``, from a generator; have ``more`` members after u; or send u ``astray`` or ``away``.
"""

import os
import sys
import time

from celery import chord, group
from celery.signals import after_task_publish, before_task_publish

import failwell
from lab.app import app
from lab.deaths import die
from lab.diary import Diary

diary = Diary(os.environ["TMPDIR"])


def send(case, shape, fate):
    def step(name):
        return app.signature("lab.step", (), {"case": case, "name": name}, task_id=f"{case}-{name}")

    def meet_fate(headers, **_):
        if headers["id"] == f"{case}-u":
            if fate.startswith("wait"):
                diary.wait_until_set(case, "go")
            if "die" in fate:
                die()
            if fate == "exit":
                sys.exit()

    (after_task_publish if "after" in fate else before_task_publish).connect(meet_fate)
    # On a member, since on the group it would run the generator.
    members = [failwell.on_end(step("s"), app.signature("lab.ended", (), {"case": case}))]
    members += map(step, "tuvwxyz" if "more" in shape else "tu")
    if (queue := shape.partition("_")[0]) in ("astray", "away"):
        members[2].set(queue=queue)
    workflow = group((one for one in members) if "lazy" in shape else members, app=app)
    if "chord" in shape:
        errback = app.signature("lab.errback", (), {"case": case})
        workflow = chord(workflow, step("b").on_error(errback), app=app)
    workflow.delay()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if not os.fork():
            send(*argument.split(":"))
            sys.exit()
    time.sleep(3600)  # The test ends the whole group.
