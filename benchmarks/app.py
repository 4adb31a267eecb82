"""What the benchmarks' workers import."""

import json
import os
import sys

from celery import signals

from benchmarks.tasks import build

app = build(**json.loads(os.environ["BENCH"]))


@signals.worker_ready.connect
def announce(sender, **_):
    """Celery says this at INFO, and these workers log at WARNING, as they would in production."""
    print(f"{sender.hostname} ready.", file=sys.__stdout__, flush=True)
