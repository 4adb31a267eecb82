"""Each task writes down the schema that it finds itself in."""

import os

from django.db import connection
from tenant_schemas_celery.app import CeleryApp

import failwell
from lab.diary import Diary
from lab.rig import DEFAULTS
from lab.tasks import FAULTS

diary = Diary(os.environ["TENANTS_FOLDER"])
app = CeleryApp("tenants", broker=os.environ["DJANGO_LAB_BROKER"], backend="django-db")
app.conf.update(DEFAULTS, imports=["apps.strict_backends.tasks"])
failwell.install(app)


def note(case, name):
    diary.write(case, name, schema=connection.schema_name, tenant=type(connection.tenant).__name__)


class Watched(app.Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(kwargs["case"], "on_failure")


@app.task(bind=True, base=Watched)
def step(self, *_, case, name, fault=None):
    note(case, name)
    if fault:
        FAULTS[fault](self, {})
    return name


@app.task
def called_errback(request, exc, traceback, *, case):
    note(case, "called errback")


@app.task
def sent_errback(task_id):
    note(task_id, "sent errback")
