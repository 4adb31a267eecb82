"""Nautobot's nautobot_config.py. Its servers come from the NAUTOBOT_* variables of rig.py."""

import os

from nautobot.core.celery import app
from nautobot.core.settings import *  # noqa: F403

import failwell

# With these it contacts nothing.
INSTALLATION_METRICS_ENABLED = False
RELEASE_CHECK_URL = ""

if not os.environ.get("WITHOUT_FAILWELL"):
    failwell.install(app)
CELERY_FAILWELL_REDACT = ["community"]
CELERY_FAILWELL_ENCRYPTION_KEYS = os.environ["JOURNAL_KEY"]
CELERY_FAILWELL_LEASE = "3s"
CELERY_WORKER_LOST_WAIT = 1
