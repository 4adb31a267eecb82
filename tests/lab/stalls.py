"""For a worker's ``imports``: it writes down its alerts, and has a fault that requeues a step."""

from celery.exceptions import Reject

from failwell import signals
from lab import tasks
from lab.app import app
from lab.diary import Diary

tasks.FAULTS["requeue"] = lambda task, _: tasks.throw(Reject("not now", requeue=True))


@signals.cause_opened.connect
def note_alert(cause, run_id, **_):
    Diary(app.conf.lab_folder).write("alerts", "alert", name=cause["place"], kind=cause["kind"])
