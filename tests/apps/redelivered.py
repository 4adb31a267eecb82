"""Tasks whose messages come back. For a worker's ``imports``."""

import json
import os
import signal

from celery import shared_task
from celery.exceptions import Reject

import failwell
from lab.diary import Diary

diary = Diary(json.loads(os.environ["LAB"])["folder"])


def first_time(case):
    before = diary.is_set(case, "came")
    diary.set(case, "came")
    return not before


@shared_task(name="lab.show_receipt", bind=True)
def show_receipt(self, *_, case, name):
    """Writes down what SQS says of its message, and fails until its case is mended."""
    properties = self.request.properties
    receipt = properties["delivery_info"]["sqs_message"]
    seen = {"system": receipt["Attributes"], "own": receipt.get("MessageAttributes")}
    diary.write(case, "receipt", delay=properties.get("DelaySeconds"), **seen)
    if not diary.is_set(case, "mended"):
        raise ValueError("it broke")
    return name


@shared_task(name="lab.requeues_midway", acks_late=True)
def requeues_midway(*, case, name):
    for item in failwell.each("abc", checkpoint=True):
        with item as letter:
            diary.write(case, "item", name=letter)
        if letter == "b" and first_time(case):
            raise Reject("later", requeue=True)
    return name


@shared_task(name="lab.dies_once", bind=True, acks_late=True, acks_on_failure_or_timeout=False)
def dies_once(self, *, case, name):
    if first_time(case):
        diary.write(case, "receipt", handle=self.request.properties["delivery_tag"])
        os.kill(os.getpid(), signal.SIGKILL)
    return name


if json.loads(os.environ["LAB"])["settings"].get("lab_newer"):

    @shared_task(name="lab.newer")
    def newer(*, case, name):
        return name
