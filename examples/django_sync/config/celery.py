import os

from celery import Celery

import failwell

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")

app = Celery("django_sync")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
failwell.install(app)
