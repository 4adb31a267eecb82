"""A lab whose tasks take card numbers. Workers import this module as their app."""

import json
import os
import signal

from celery import Task

import failwell
from lab.diary import Diary
from lab.tasks import Boom, build


class Masking(Task):
    def apply_async(self, *args, **options):
        return super().apply_async(*args, **options | {"kwargsrepr": "{...}"})


def add_tasks(app, diary):
    def task(function, name=None, **options):
        app.task(function, name=f"lab.{name or function.__name__}", shared=False, **options)

    def charge(*cards, case=None, fail=False, card=None, gate=None):
        diary.write(case, "charge", cards=cards, card=card)
        if gate:
            diary.wait_until_set(case, gate)
        if fail:
            raise Boom(f"declined {cards} {card}")

    def loose(**anything):
        diary.write("loose", "charge")

    def refund(request, exc, traceback, card=None, *, case):
        diary.write(case, "refund", card=card)

    def charge_each(cards):
        for item in failwell.each(cards, checkpoint=True):
            with item as card:
                if card == cards[-1]:
                    raise Boom(f"declined {card}")

    def witness(request, exc, traceback, *, case):
        diary.write(case, "witness", kwargs=request.kwargs)

    def die(*, case):
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def pay(self, note, card, *, case, pan=None):
        diary.write(case, "pay")
        error = Boom(f"declined {card} {pan}")
        raise self.retry(exc=error, countdown=0, max_retries=1)

    for function in (charge, loose, refund, charge_each):
        task(function, resumable=False)
    task(witness)
    task(die)
    task(pay, bind=True)
    task(pay, "masking_pay", bind=True, base=Masking)


if "LAB" in os.environ:
    lab = json.loads(os.environ["LAB"])
    app = build(**lab)
    add_tasks(app, Diary(lab["folder"]))
