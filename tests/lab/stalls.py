"""For a worker's ``imports``: it writes down its alerts, and has a fault that requeues a step."""

from celery.exceptions import Reject

from failwell import signals
from lab import tasks
from lab.app import app
from lab.diary import Diary
from support import wait_for

tasks.FAULTS["requeue"] = lambda task, _: tasks.throw(Reject("not now", requeue=True))


@signals.cause_opened.connect
def note_alert(cause, run_id, **_):
    diary = Diary(app.conf.lab_folder)
    diary.write("alerts", "alert", name=cause["place"], about=f"{cause['task']} {cause['type']}")
    if cause["place"] == "slow-pager":
        wait_for(lambda: diary.read("alerts", "paged"))
